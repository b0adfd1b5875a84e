"""`tokenwell quantize` writes a checkpoint that loads, and that loses less than plain NF4."""

import re
import subprocess

import pytest
from transformers import AutoModelForCausalLM

from tests import live
from tests.oracles import reference_logits, with_exact_nf4
from tests.served_logits import served_logits
from tests.support import ROOT, save_tiny
from worker import TokenwellError
from worker.calibration import command, weights, writing
from worker.options import WorkerOptions
from worker.runners.checks import mean_kl

PASSAGES = [list(range(10, 200))]
LICENSE = ROOT / "LICENSE"
REPORTED_KL = re.compile(r": (\d\.\d+)")


def quantize(model_path, output, calibration_file=None):
    options = WorkerOptions(model_path=model_path)
    return command.quantize(options, output, calibration_file, calibration_tokens=1024)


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
    monkeypatch.setattr(command, "round_to_nearest", lambda _: 1 / 0)
    with pytest.raises(TokenwellError, match="nf4 is finished, but cannot be measured"):
        quantize(model_path, tmp_path / "nf4", LICENSE)
    assert load(tmp_path / "nf4", "auto", startup_checks=False).info.dtype == "int4"
