"""Faults injected into a step."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from tests import support
from tests.support import Tap, ids_of, start, wait_for
from worker import GenerationError

POISON = 366
PROMPTS = [[5, 6, 7], [POISON, 9], list(range(20, 60))]


@pytest.fixture(params=["fused", "generic"])
def worker(request, load, small_llama):
    return load(small_llama, runner=request.param)


def all_at_once(worker, tap):
    tap.hold()
    streams = [start(worker, prompt, 12) for prompt in PROMPTS]
    tap.release()
    return streams


@pytest.mark.parametrize("fault", ["raises", "nan", "out of memory"])
def test_only_the_request_at_fault_fails(worker, fault):
    expected, tap = [ids_of(start(worker, prompt, 12)) for prompt in PROMPTS], Tap(worker)

    def spoil(chunk, logits):
        if chunk.sequence.tokens[0] == POISON and chunk.end > 5:
            logits[7] = np.nan

    def strike(chunks):  # after the forward, so that caches have already changed
        if any(chunk.sequence.tokens[0] == POISON and chunk.end > 5 for chunk in chunks):
            raise RuntimeError(f"{fault}\nand a second line")

    tap.after, tap.computed = (spoil, tap.computed) if fault == "nan" else (None, strike)
    first, poisoned, last = all_at_once(worker, tap)
    seen = []
    with pytest.raises(GenerationError, match="NaN" if fault == "nan" else f"{fault}$"):
        seen.extend(poisoned)
    assert [ids_of(first), ids_of(seen), ids_of(last)] == [
        expected[0],
        expected[1][:4],
        expected[2],
    ]
    assert worker.engine.stats().cache_usage == 0


def test_out_of_memory_shrinks_the_step_and_retries(worker, caplog):
    expected, tap = [ids_of(start(worker, prompt, 12)) for prompt in PROMPTS], Tap(worker)

    def scarce(chunks):
        if len(chunks) > 1 or chunks[0].size > 20:
            raise torch.OutOfMemoryError("CUDA out of memory")

    tap.before = scarce
    assert list(map(ids_of, all_at_once(worker, tap))) == expected
    assert "at most 1 sequences" in caplog.text
    tap.reset()
    list(start(worker, [1], 200))
    tap.widest = 0
    assert (list(map(ids_of, all_at_once(worker, tap))), tap.widest) == (expected, 3)


@pytest.mark.parametrize("kernels", ["auto", "torch"])
def test_pages_that_held_nan_harm_no_later_request(load, tmp_path, kernels):
    folder, model = support.save_tiny(tmp_path, "llama")
    expected = support.reference_ids(model, [5, 6, 7], 20)
    model.model.embed_tokens.weight.data[0] = torch.nan  # also the id that pads a batch
    model.save_pretrained(folder)
    worker = load(folder, kernels=kernels)
    with pytest.raises(GenerationError, match="NaN"):
        list(start(worker, [0] * 15, 1))
    assert list(map(ids_of, support.staggered(worker, [[5, 6, 7]] * 3, [20] * 3))) == [expected] * 3


@pytest.mark.parametrize("step", [0, 2])
def test_errors_over_http(server, step):
    def fail(chunks):
        if chunks[0].start >= step:
            raise ValueError("the well is dry")

    server.tap.before = fail
    response = server.post("/generate_stream", prompt="Hi")
    lines = list(map(json.loads, response.text.splitlines()))
    assert (response.status_code, len(lines)) == (200 if step else 500, step + 1)
    assert lines[-1] == {"text": "Generation failed: ValueError: the well is dry", "error_code": 1}
    assert server.post("/generate", prompt="Hi").status_code == 500
    *_, error, done = server.post("/v1/completions", prompt="Hi", stream=True).text.split("\n\n")[
        :-1
    ]
    assert "the well is dry" in json.loads(error[6:])["error"]["message"]
    assert done == "data: [DONE]"


def test_a_lost_device_ends_everything(worker):
    def lose(chunks):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    tap = Tap(worker)
    tap.before = lose
    for stream in all_at_once(worker, tap):
        with pytest.raises(GenerationError, match="engine has died"):
            list(stream)
    with pytest.raises(GenerationError, match="illegal memory access"):
        start(worker, [1], 1)
    assert worker.engine.died


def test_a_stuck_step_fails_health(server, monkeypatch):
    monkeypatch.setattr(server.server.state.settings, "step_timeout", 0.05)
    server.tap.hold()
    stream = start(server.worker, "Hi", 2)
    wait_for(lambda: server.client.get("/health").status_code == 503)
    assert "--step-timeout" in server.client.get("/health").json()["reason"]
    server.tap.reset()
    assert len(list(stream)) == 2
    wait_for(lambda: server.client.get("/health").status_code == 200)


@pytest.mark.parametrize("step_tokens", [512, 24])
@pytest.mark.parametrize("kernels", ["auto", "torch"])
def test_a_nan_request_does_not_spoil_a_shared_prefix(load, tmp_path, kernels, step_tokens):
    folder, model = support.save_tiny(tmp_path, "llama")
    prefix = list(range(10, 27))
    expected = support.reference_ids(model, prefix, 5)
    model.model.embed_tokens.weight.data[0] = torch.nan
    model.save_pretrained(folder)
    worker = load(folder, kernels=kernels, max_step_tokens=step_tokens)
    with pytest.raises(GenerationError, match="NaN"):
        list(start(worker, [*prefix[:16], 0, *prefix], 1))
    assert ids_of(start(worker, prefix, 5)) == expected


def test_a_fault_beside_a_dynamic_ntk_sequence_leaves_its_tokens_alone(load, old_checkpoint):
    worker = load(old_checkpoint("dynamic"), runner="generic", max_model_len=256)
    expected, tap = ids_of(start(worker, PROMPTS[0], 90)), Tap(worker)

    def strike(chunks):
        if len(chunks) > 1 and chunks[0].end == 70:
            worker.engine.runner.forget(chunks[0].sequence)

    tap.before = strike
    tap.hold()
    streams = [start(worker, PROMPTS[0], 90)]
    tap.allow(2)  # so the two need other tables at each step
    streams.append(start(worker, PROMPTS[0], 90))
    tap.release()
    assert list(map(ids_of, streams)) == [expected] * 2


def test_a_lost_cache_is_rebuilt_in_small_forwards(load, small_llama, monkeypatch):
    worker = load(small_llama, runner="generic", max_step_tokens=64)
    expected, calls, sizes = (
        ids_of(start(worker, [7] * 300, 9)),
        worker.engine.runner.forward,
        [],
    )
    step = calls.step

    def flaky(ids, new, *rest):
        sizes.append(new)
        if len(sizes) == 3:
            raise torch.OutOfMemoryError("out of memory")
        return step(ids, new, *rest)

    monkeypatch.setattr(calls, "step", flaky)
    assert (ids_of(start(worker, [7] * 300, 9, cache_salt="cold")), max(sizes)) == (expected, 64)


@pytest.mark.parametrize("outcome", ["length", "error"])
def test_an_engine_that_dies_as_a_sequence_ends_leaves_no_reader_waiting(worker, outcome):
    def die(_):
        raise SystemError("broken")

    worker.engine.stat_logger.ended = die
    if outcome == "error":
        Tap(worker).after = lambda chunk, logits: logits.fill(np.nan)
    stream = start(worker, [5], 1)
    with ThreadPoolExecutor(1) as pool, stream, pytest.raises(GenerationError, match="has died"):
        pool.submit(list, stream).result(support.PATIENCE)


@pytest.mark.parametrize(
    "message",
    [
        "CUDA error: CUBLAS_STATUS_NOT_SUPPORTED when calling `cublasGemmEx(...)`",
        "CUDA error: invalid configuration argument\nCompile to enable device-side assertions.",
    ],
)
def test_a_cuda_error_that_does_not_stick_fails_one_request(worker, message):
    def refuse(chunks):
        if any(chunk.sequence.tokens[0] == POISON for chunk in chunks):
            raise RuntimeError(message)

    tap = Tap(worker)
    tap.before = refuse
    first, poisoned, last = all_at_once(worker, tap)
    with pytest.raises(GenerationError, match="Generation failed"):
        list(poisoned)
    assert [len(list(first)), len(list(last))] == [12, 12]
