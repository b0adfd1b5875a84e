"""The library's own ways to go wrong."""

import weakref

import pytest
import torch

from tests.support import ids_of, save_tiny, start
from worker import GenerateRequest, GenerationError, LoadError, ModelWorker, RequestError


def test_a_wrong_argument_says_what_is_wanted(load, tiny_llama):
    worker = load(tiny_llama)
    for wrong in ("Hello", {"prompt": "Hello"}):
        with pytest.raises(RequestError, match=r"GenerateRequest\(prompt="):
            worker.generate(wrong)
    with pytest.raises(RequestError, match="n: send a request for each answer"):
        GenerateRequest(prompt="Hello", n=3)


@pytest.mark.parametrize("runner", ["fused", "generic"])
@pytest.mark.parametrize("name", ["built-in", "internlm"])
def test_closing_frees_the_weights(tiny_llama, old_checkpoint, runner, name):
    modules = []
    hook = torch.nn.modules.module.register_module_module_registration_hook(
        lambda parent, _, module: modules.append(weakref.ref(module))
    )
    with hook:
        folder = tiny_llama if name == "built-in" else old_checkpoint(name)
        worker = ModelWorker(folder, "float32", "cpu", runner=runner)
    finished = start(worker, [5, 6], 2)
    list(finished)
    assert any(module() is not None for module in modules)
    worker.close()
    assert [type(module()) for module in modules if module() is not None] == []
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
