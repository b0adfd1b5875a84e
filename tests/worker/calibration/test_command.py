"""`tokenwell quantize` writes a checkpoint that loads, and that loses less than plain NF4."""

import re
import subprocess

import pytest
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tests import live
from tests.multimodal_models import save_multimodal
from tests.oracles import reference_logits, with_exact_nf4
from tests.served_logits import served_logits
from tests.support import ROOT, save_tiny
from worker import TokenwellError
from worker.calibration import command, evaluation, sensitivity, weights, writing
from worker.calibration.lazy_model import LazyModel
from worker.calibration.residual_stream import ResidualStream
from worker.loading.checkpoint import Checkpoint
from worker.loading.classes import ModelClasses
from worker.options import WorkerOptions
from worker.quantization.layouts import take_matrix
from worker.quantization.scheme import Scheme
from worker.runners.checks import mean_kl

PASSAGES = [list(range(10, 200))]
LICENSE = ROOT / "LICENSE"
REPORTED_KL = re.compile(r": (\d\.\d+)")


def quantize(model_path, output, calibration_file=None, **options):
    model = WorkerOptions(model_path=model_path)
    return command.quantize(model, output, calibration_file, calibration_tokens=1024, **options)


def served_kl(load, original_path, quantized_path):
    """Return the KL between two checkpoints as Tokenwell serves them."""
    original = load(original_path)
    passages = [original.client.tokenize(LICENSE.read_text())[:256]]
    return mean_kl(served_logits(original, passages), served_logits(load(quantized_path), passages))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        ("llama", {"hidden_size": 64}),
        # Blocks cross rows, at widths that bitsandbytes gets right on AVX-512: no multiples of 16.
        ("gpt2", {"hidden_size": 66, "num_attention_heads": 6}),
    ],
    ids=["llama", "gpt2"],
)
def test_transformers_and_tokenwell_load_the_result(load, tmp_path, monkeypatch, kind, sizes):
    monkeypatch.setattr(writing, "_SHARD_BYTES", 30_000)
    model_path, model = save_tiny(tmp_path / "model", kind, **sizes)
    output = tmp_path / "nf4"
    report = quantize(model_path, output)
    assert report.kl < 0.75 * report.plain_kl
    assert len(list(output.glob("model-*.safetensors"))) > 1

    in_transformers = AutoModelForCausalLM.from_pretrained(output)
    if kind == "gpt2":  # This kernel refuses such widths.
        for module in in_transformers.modules():
            module.support_avx512bf16_for_cpu = False
    transformers_logits = reference_logits(in_transformers, PASSAGES)
    worker = load(output, "auto")
    assert worker.info.dtype == "int4"
    assert worker.info.runner == "fused"
    original_logits = reference_logits(model, PASSAGES)
    quantization_kl = mean_kl(original_logits, transformers_logits)
    assert mean_kl(transformers_logits, served_logits(worker, PASSAGES)) < quantization_kl / 8
    if kind == "llama":
        plain_nf4_logits = reference_logits(with_exact_nf4(model), PASSAGES)
        assert quantization_kl < mean_kl(original_logits, plain_nf4_logits)


@pytest.mark.slow
def test_old_custom_code_is_calibrated_on_a_file(load, old_checkpoint, tmp_path):
    model_path = old_checkpoint("chatglm3")
    report = quantize(model_path, tmp_path / "nf4", LICENSE)
    assert 0 < report.kl < report.plain_kl
    assert served_kl(load, model_path, tmp_path / "nf4") < report.plain_kl


@pytest.mark.slow
@pytest.mark.extended
def test_the_command_line_runs_on_old_code_with_a_file(load, old_checkpoint, tmp_path):
    model_path = old_checkpoint("chatglm3")
    output = tmp_path / "nf4"
    text_file = tmp_path / "text.txt"
    text_file.write_bytes(LICENSE.read_text().encode("utf-16"))
    flags = ("--model-path", model_path, "--output", output, "--calibration-file", text_file)
    done = subprocess.run(
        live.command("quantize", *flags), cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    kl, plain_kl = map(float, REPORTED_KL.findall(done.stdout))
    assert 0 < kl < 0.75 * plain_kl
    assert "matrices to go" in done.stderr
    assert served_kl(load, model_path, output) < 0.75 * plain_kl


@pytest.mark.slow
def test_extra_bits_go_to_the_matrices_that_matter(load, tmp_path):
    model_path, model = save_tiny(tmp_path / "model", "llama")
    # Whatever the first layer's MLP gets wrong hardly reaches the output.
    model.model.layers[0].mlp.down_proj.weight.data *= 0.01
    model.save_pretrained(model_path)
    plain = quantize(model_path, tmp_path / "plain", LICENSE)
    report = quantize(model_path, tmp_path / "mixed", LICENSE, bits=6)
    assert report.kl < 0.4 * plain.kl

    written = load_file(tmp_path / "mixed" / "model.safetensors")
    bits = {}
    for name, module in model.named_modules():
        if name.endswith("_proj"):
            if f"{name}.weight_scale_int5" in written:
                bits[name, module.weight.numel()] = 5
            else:
                bits[name, module.weight.numel()] = 4 if f"{name}.weight.absmax" in written else 8
    assert set(bits.values()) == {4, 5, 8}
    assert all(count == 4 for (name, _), count in bits.items() if "layers.0.mlp" in name)
    total_bits = sum(size * (count + 0.25) for (_, size), count in bits.items())
    assert 5.7 < total_bits / sum(size for _, size in bits) <= 6
    assert served_kl(load, model_path, tmp_path / "mixed") < 0.5 * plain.kl


@pytest.mark.slow
def test_int5_is_refused_by_transformers_and_planned_for_each_backend(load, tmp_path, caplog):
    model_path, _ = save_tiny(tmp_path / "model", "llama")
    quantize(model_path, tmp_path / "int5", LICENSE, bits=6)
    assert not any("absmax" in name for name in load_file(tmp_path / "int5" / "model.safetensors"))
    with pytest.raises(RuntimeError, match="mismatch"):  # It must not make up random weights.
        AutoModelForCausalLM.from_pretrained(tmp_path / "int5")
    load(tmp_path / "int5", "auto", kernels="bitsandbytes", startup_checks=False)
    assert "was planned" not in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize(("head_bits", "is_tied"), [(5, True), (4, True), (4, False)])
@pytest.mark.sweep(every=2)
def test_the_lm_head_takes_fewer_bits(load, tmp_path, head_bits, is_tied):
    model_path, model = save_tiny(tmp_path / "model", "llama", tie_word_embeddings=is_tied)
    report = quantize(model_path, tmp_path / "small", LICENSE, bits=8.2, head_bits=head_bits)
    stored = load_file(tmp_path / "small" / "model.safetensors")
    assert any(name.startswith("lm_head.") for name in stored) != is_tied
    prefix = "model.embed_tokens." if is_tied else "lm_head."
    tensors = {name.removeprefix(prefix): stored[name] for name in stored if prefix in name}
    codes = take_matrix(Scheme("bitsandbytes", bits=4), tensors).read()
    assert codes.bits + codes.high_bits == head_bits

    # Nearly all the layers have 8 bits, so most of the error is the lm_head's.
    original_logits = reference_logits(model, PASSAGES)
    model.lm_head.weight.data.copy_(codes.all_values())
    expected_logits = reference_logits(model, PASSAGES)
    head_kl = mean_kl(original_logits, expected_logits)
    assert report.kl > head_kl / 20
    for kernels in ("auto", "torch", "bitsandbytes"):
        worker = load(tmp_path / "small", "auto", kernels=kernels)
        assert worker.info.runner == "fused"
        assert mean_kl(expected_logits, served_logits(worker, PASSAGES)) < 0.8 * head_kl


@pytest.mark.slow
@pytest.mark.extended
def test_a_vision_tower_with_biases_does_not_stop_the_decoder_from_loading(load, tmp_path):
    """Gemma 3's tower and decoder both have a `self_attn.k_proj`, and only one has a bias."""
    (tmp_path / "model").mkdir()
    save_multimodal("google/gemma-3-27b-it", tmp_path / "model")
    report = quantize(tmp_path / "model", tmp_path / "nf4", LICENSE)
    assert served_kl(load, tmp_path / "model", tmp_path / "nf4") < report.plain_kl


def test_an_lm_head_that_cannot_be_stored_is_refused_at_once(tmp_path):
    sizes = {"hidden_size": 66, "num_attention_heads": 6}
    model_path, _ = save_tiny(tmp_path / "model", "gpt2", **sizes)
    with pytest.raises(TokenwellError, match="--head-bits needs a hidden size that is a multiple"):
        quantize(model_path, tmp_path / "small", head_bits=5)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "sizes"), [("mixtral", {}), ("gpt_oss", {"head_dim": 16})])
@pytest.mark.sweep(every=2)
def test_experts_are_calibrated_too(load, tmp_path, kind, sizes):
    experts = {"num_local_experts": 4, "num_experts_per_tok": 2}
    model_path, _ = save_tiny(tmp_path / "model", kind, **experts, **sizes)
    report = quantize(model_path, tmp_path / "nf4", LICENSE)
    assert report.kl < 0.75 * report.plain_kl
    assert report.nbytes < 0.4 * (model_path / "model.safetensors").stat().st_size
    assert served_kl(load, model_path, tmp_path / "nf4") < 0.75 * report.plain_kl
    with pytest.raises(RuntimeError, match="mismatch"):  # It must not make up random experts.
        AutoModelForCausalLM.from_pretrained(tmp_path / "nf4")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "values", "scales"),
    [("granite", {"residual_multiplier": 0.25}, [0.25] * 4), ("gemma2", {"head_dim": 16}, [])],
)
def test_only_what_adds_straight_to_the_residual_stream_repairs_it(tmp_path, kind, values, scales):
    model_path, _ = save_tiny(tmp_path, kind, **values)
    stream = ResidualStream(LazyModel(ModelClasses(Checkpoint.find(str(model_path)), True)))
    stream.find_writers(PASSAGES[0])
    assert list(stream.scale_by_matrix.values()) == pytest.approx(scales, rel=1e-3)
    assert all(name.endswith(("o_proj", "down_proj")) for name in stream.scale_by_matrix)


@pytest.mark.slow
def test_code_without_gradients_is_still_calibrated(tmp_path, monkeypatch, caplog):
    def refuse(*_):
        raise RuntimeError("a variable has been modified by an inplace operation")

    monkeypatch.setattr(sensitivity, "_backpropagate", refuse)
    model_path, _ = save_tiny(tmp_path / "model", "llama")
    report = quantize(model_path, tmp_path / "nf4", LICENSE)
    assert report.kl < report.plain_kl
    assert "lack of gradients" in caplog.text
    with pytest.raises(TokenwellError, match="--bits needs"):
        quantize(model_path, tmp_path / "mixed", LICENSE, bits=6)


def test_nothing_is_overwritten_or_left_half_written(tmp_path, monkeypatch):
    model_path, _ = save_tiny(tmp_path / "model", "llama")
    output = tmp_path / "new"
    (tmp_path / "short.txt").write_text("A well.")
    files_before = sorted(tmp_path.rglob("*"))
    for arguments, message in [
        ((model_path, model_path), "exists already"),
        ((model_path, output, tmp_path / "short.txt"), "too short"),
        ((model_path, output, tmp_path / "absent.txt"), "Cannot read"),
    ]:
        with pytest.raises(TokenwellError, match=message):
            quantize(*arguments)

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(weights, "quantize_matrix", interrupt)
    with pytest.raises(KeyboardInterrupt):
        quantize(model_path, output, LICENSE)
    assert sorted(tmp_path.rglob("*")) == files_before


@pytest.mark.slow
def test_a_failure_while_measuring_keeps_the_result(load, tmp_path, monkeypatch):
    model_path, _ = save_tiny(tmp_path / "model", "llama")
    monkeypatch.setattr(evaluation, "round_to_nearest", lambda _: 1 / 0)
    with pytest.raises(TokenwellError, match="nf4 is finished, but cannot be measured"):
        quantize(model_path, tmp_path / "nf4", LICENSE)
    assert load(tmp_path / "nf4", "auto", startup_checks=False).info.dtype == "int4"
