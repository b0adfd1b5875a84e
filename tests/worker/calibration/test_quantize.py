"""`tokenwell quantize`."""

import re
import subprocess

import pytest
import torch
from transformers import AutoModelForCausalLM

from bench.quality import own_logits, served_logits, with_exact_nf4
from tests.live import command
from tests.old_code import recipes
from tests.support import ROOT, save_tiny
from worker import TokenwellError
from worker.calibration import command as rounding
from worker.calibration import writing
from worker.calibration.nf4 import Inputs, round_plainly, round_with_care
from worker.options import WorkerOptions
from worker.quantization.scales import bitsandbytes_functions, rounded_to_nf4
from worker.runners.checks import mean_kl

TEXT = [list(range(10, 200))]


def quantize(folder, output, text=None):
    return rounding.quantize(WorkerOptions(model_path=folder), output, text, 1024)


@pytest.mark.parametrize("columns", [192, 200])
def test_products_change_less_than_under_plain_rounding(columns):
    torch.manual_seed(0)
    weight, mixing = torch.randn(70, columns), torch.randn(24, columns)
    seen, unseen = (torch.randn(2, 2000, 24) @ mixing + torch.randn(2, 2000, columns)).unbind()
    rounded, values = round_with_care(weight, Inputs(seen), torch.float32)
    theirs = bitsandbytes_functions().dequantize_4bit(rounded.codes, rounded.state)
    torch.testing.assert_close(theirs.view_as(values), values)
    torch.testing.assert_close(round_plainly(weight), rounded_to_nf4(weight))
    ours, plain = (
        (unseen @ (w - weight).T).square().sum() for w in (values, round_plainly(weight))
    )
    assert ours < 0.3 * plain


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_transformers_and_tokenwell_load_the_result(load, tmp_path, monkeypatch, kind):
    monkeypatch.setattr(writing, "_SHARD_BYTES", 30_000)
    # Its blocks cross rows, at widths that bitsandbytes gets right on AVX-512: no multiples of 16.
    sizes = {"hidden_size": 66, "num_attention_heads": 6} if kind == "gpt2" else {"hidden_size": 64}
    folder, model = save_tiny(tmp_path / "model", kind, **sizes)
    report = quantize(folder, tmp_path / "nf4")
    assert report.kl < 0.75 * report.plain_kl
    assert len(list((tmp_path / "nf4").glob("model-*.safetensors"))) > 1
    plain = AutoModelForCausalLM.from_pretrained(tmp_path / "nf4")
    if kind == "gpt2":  # this kernel refuses such widths
        for module in plain.modules():
            module.support_avx512bf16_for_cpu = False
    theirs = own_logits(plain, TEXT)
    worker = load(tmp_path / "nf4", "auto")
    assert (worker.info.dtype, worker.info.runner) == ("int4", "fused")
    exact = own_logits(model, TEXT)
    assert mean_kl(theirs, served_logits(worker, TEXT)) < mean_kl(exact, theirs) / 8
    if kind == "llama":
        assert mean_kl(exact, theirs) < mean_kl(exact, own_logits(with_exact_nf4(model), TEXT))


def test_the_commands_run_on_old_code_with_a_file(load, tmp_path):
    folder, text = recipes.build("chatglm3", tmp_path / "old"), tmp_path / "text.txt"
    text.write_bytes((ROOT / "LICENSE").read_text().encode("utf-16"))
    flags = ("--model-path", folder, "--output", tmp_path / "nf4", "--calibration-file", text)
    done = subprocess.run(command("quantize", *flags), cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    ours, plain = map(float, re.findall(r": (\d\.\d+)", done.stdout))
    assert 0 < ours < 0.75 * plain
    assert "matrices to go" in done.stderr
    original = load(folder)
    ids = [original.client.tokenize((ROOT / "LICENSE").read_text())[:256]]
    exact, rounded = served_logits(original, ids), load(tmp_path / "nf4")
    assert mean_kl(exact, served_logits(rounded, ids)) < 0.75 * plain


def test_nothing_is_overwritten_or_left_half_written(tmp_path, monkeypatch):
    folder, _ = save_tiny(tmp_path / "model", "llama")
    experts, _ = save_tiny(tmp_path / "experts", "mixtral")
    (tmp_path / "short.txt").write_text("A well.")
    before = sorted(tmp_path.rglob("*"))
    for arguments, message in [
        ((folder, folder), "exists already"),
        ((folder, tmp_path / "new", tmp_path / "short.txt"), "too short"),
        ((folder, tmp_path / "new", tmp_path / "absent.txt"), "Cannot read"),
        ((experts, tmp_path / "new"), "experts"),
    ]:
        with pytest.raises(TokenwellError, match=message):
            quantize(*arguments)

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(rounding, "round_with_care", interrupt)
    with pytest.raises(KeyboardInterrupt):
        quantize(folder, tmp_path / "new", ROOT / "LICENSE")
    assert sorted(tmp_path.rglob("*")) == before


def test_a_failure_while_measuring_keeps_the_result(load, tmp_path, monkeypatch):
    folder, _ = save_tiny(tmp_path / "model", "llama")
    monkeypatch.setattr(rounding, "round_plainly", lambda _: 1 / 0)
    with pytest.raises(TokenwellError, match="nf4 is finished, but cannot be measured"):
        quantize(folder, tmp_path / "nf4", ROOT / "LICENSE")
    assert load(tmp_path / "nf4", "auto", startup_checks=False).info.dtype == "int4"
