"""`--calibrate` quantizes at the first start, and later starts reuse the result."""

import gc
import logging
import sys

import pytest

from server.commands.loading import load_workers
from server.settings import Settings
from tests.support import ROOT, save_tiny
from worker import TokenwellError
from worker.calibration import cached, command

pytestmark = pytest.mark.slow


@pytest.fixture
def serve(tmp_path, monkeypatch, caplog):
    """Return a function that loads a model as `serve` does. It says whether it calibrated."""
    folder, _ = save_tiny(tmp_path / "model", "llama")
    caplog.set_level(logging.INFO)
    monkeypatch.setattr(gc, "freeze", lambda: None)
    monkeypatch.setattr(sys, "setswitchinterval", lambda _: None)
    calls = []

    def quantize_quickly(options, output, _file, _tokens, *bits):
        calls.append(bits)
        return command.quantize(options, output, ROOT / "LICENSE", 1024, *bits)

    monkeypatch.setattr(cached, "quantize", quantize_quickly)

    def start(**flags):
        calls.clear()
        caplog.clear()
        flags = {"calibrate": True, "disk_cache_dir": tmp_path / "cache", **flags}
        [(worker, _)] = load_workers(Settings(model_path=folder, device="cpu", **flags))
        with worker:
            assert worker.info.dtype == "int4"
            assert (worker.info.quantized_by == "bitsandbytes") == flags["calibrate"]
        return bool(calls)

    return start


def test_it_calibrates_again_only_after_a_change_or_damage(serve, tmp_path):
    assert serve()
    assert not serve(dtype="int4", max_batch_size=3)
    [weights] = (tmp_path / "cache").glob("*.calibrated/model.safetensors")
    weights.write_bytes(weights.read_bytes()[:-1] + b"?")
    assert serve()
    (tmp_path / "model" / "chat_template.jinja").write_text("{{ messages[0].content }}")
    assert serve()
    assert serve(head_bits=5)
    assert [path.suffix for path in (tmp_path / "cache").iterdir()] == [".calibrated"] * 3


def test_it_serves_without_a_cache_too(serve, tmp_path, caplog):
    assert serve(disk_cache=False)
    assert "repeated at each start" in caplog.text
    assert not (tmp_path / "cache").exists()


def test_plain_nf4_gets_a_hint_and_flags_that_conflict_an_error(serve, caplog):
    assert not serve(calibrate=False, dtype="int4")
    assert "--calibrate" in caplog.text
    with pytest.raises(TokenwellError, match="not with --dtype int8"):
        serve(dtype="int8")
    with pytest.raises(TokenwellError, match="--bits needs --calibrate"):
        serve(calibrate=False, bits=5)
    with pytest.raises(TokenwellError, match="--head-bits needs --calibrate"):
        serve(calibrate=False, head_bits=5)
    with pytest.raises(ValueError, match="must be 4, 5 or 8"):
        serve(head_bits=6)
