"""The library's own ways to go wrong."""

import weakref

import pytest

from tests.support import ids_of, save_tiny, start
from worker import GenerateRequest, GenerationError, LoadError, ModelWorker, RequestError
from worker.quantization.linear.native import NativeMatrix


def test_a_wrong_argument_says_what_is_wanted(load, tiny_llama):
    worker = load(tiny_llama)
    for wrong in ("Hello", {"prompt": "Hello"}):
        with pytest.raises(RequestError, match=r"GenerateRequest\(prompt="):
            worker.generate(wrong)
    with pytest.raises(RequestError, match="n: send a request for each answer"):
        GenerateRequest(prompt="Hello", n=3)


@pytest.mark.parametrize("runner", ["fused", "generic"])
@pytest.mark.parametrize("name", ["built-in", "internlm"])
def test_closing_frees_the_weights(tiny_llama, old_checkpoint, monkeypatch, runner, name):
    matrices, init = weakref.WeakSet(), NativeMatrix.__init__
    monkeypatch.setattr(NativeMatrix, "__init__", lambda m, *a: matrices.add(m) or init(m, *a))
    folder = tiny_llama if name == "built-in" else old_checkpoint(name)
    worker = ModelWorker(folder, "float32", "cpu", runner=runner)
    finished = start(worker, [5, 6], 2)
    list(finished)
    assert len(matrices) > 10
    worker.close()
    assert len(matrices) == 0
    with pytest.raises(GenerationError, match="closed"):
        start(worker, [5, 6], 2)


@pytest.mark.parametrize("runner", ["fused", "generic"])
def test_the_smallest_settings_serve_or_are_refused(load, tmp_path, runner):
    folder, _ = save_tiny(tmp_path, "llama")
    with pytest.raises(LoadError, match=r"max_model_len: .* 2"):
        load(folder, runner=runner, max_model_len=1)
    expected = ids_of(start(load(folder, runner=runner), [5], 1))
    least = {"max_model_len": 2, "max_batch_size": 1, "max_step_tokens": 1, "max_queue": 1}
    assert ids_of(start(load(folder, runner=runner, **least), [5], 9)) == expected
