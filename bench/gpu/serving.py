"""Serve tiny models through the engine on a GPU, and compare them with float32 on the CPU."""

import threading
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from bench.gpu.cases import Case, run_cases, stage_flags
from bench.gpu.decoders import (
    FLOATS,
    DecoderBuilder,
    Limits,
    Shape,
    build_runner,
    half_precision,
    require_passed,
)
from streaming import TokenEvent
from worker.engine.batch import Chunk, ForwardBatch, page_tables_on
from worker.engine.engine import Engine
from worker.engine.request import EngineRequest
from worker.engine.runner import Runner
from worker.model.spec import Decoder
from worker.sampling.gpu import compare_with_cpu
from worker.sequence import SequenceInfo

SHAPES = {
    "a dense model in 16 bits": Shape(FLOATS),
    "a dense model in NF4": Shape("NF4"),
    "experts in GPTQ": Shape("GPTQ and AWQ", num_experts=4),
    "a hybrid in FP8": Shape("FP8", is_hybrid=True),
}
_ON_TWO_GPUS = Shape("NF4", num_experts=4, is_hybrid=True)
_LIMITS = Limits(max_rows=4, context_length=64, num_pages=16)
# Three sequences make a batch that must be padded. They end at different steps.
_PROMPTS = ([5, 9, 20, 5, 9, 20, 5], [7], [30, 31, 32])
_NEW_TOKENS = (4, 7, 5)
# A near tie in a router may move a few tokens far, so the limit is on the median.
_MAX_MEDIAN_ERROR = 0.08


@dataclass
class _Options:
    max_batch_size: int = _LIMITS.max_rows
    max_step_tokens: int = 8
    max_pause: float = 60
    max_queue: int = 8
    speculation: bool = True


def generate(runner: Runner) -> list[list[TokenEvent]]:
    """Run the engine on this thread until all the prompts have their replies."""
    engine = Engine(runner, _LIMITS.num_pages, lambda ids, _: "x" * len(ids), _Options())
    requests = []
    for prompt, count in zip(_PROMPTS, _NEW_TOKENS, strict=True):
        requests.append(EngineRequest(prompt, count, logprobs=4))
    streams = engine.submit(requests)
    replies: list[list[TokenEvent]] = []

    def read_replies() -> None:
        try:
            replies.extend(list(stream) for stream in streams)
        finally:
            engine.stop("done")

    reader = threading.Thread(target=read_replies)
    reader.start()
    engine.run()
    reader.join()
    return replies


def _median_error(exact: Decoder, replies: list[list[TokenEvent]]) -> float:
    """Return how far the replies' log-probabilities are from those of one plain forward."""
    runner, _ = build_runner(exact, _LIMITS)
    errors = []
    for prompt, reply in zip(_PROMPTS, replies, strict=True):
        sequence = SequenceInfo(prompt + [token.token_id for token in reply])
        chunk = Chunk.of(sequence, page_tables=page_tables_on(range(_LIMITS.num_pages)))
        hidden = runner.backend.hidden_states(ForwardBatch((chunk,)))
        logprobs = torch.from_numpy(runner.backend.logits(hidden).numpy()).log_softmax(-1)
        for expected, token in zip(logprobs[len(prompt) - 1 :], reply, strict=False):
            assert token.score is not None
            errors.append(max(abs(float(expected[i]) - value) for i, value in token.score.top))
    return float(np.median(errors))


@torch.inference_mode()
def serve(shape: Shape, devices: list[str]) -> str:
    decoder = DecoderBuilder(shape, half_precision(devices[0]), devices).build()
    runner, checks = build_runner(decoder, _LIMITS)
    details = require_passed(checks)
    error = _median_error(DecoderBuilder(shape, torch.float32, ["cpu"]).build(), generate(runner))
    if not error <= _MAX_MEDIAN_ERROR:
        raise AssertionError(f"the log-probabilities are off by {error:.3f}")
    return f"{details}\nThe log-probabilities are off by a median of {error:.3f}."


def main() -> None:
    device = stage_flags().device
    torch.cuda.set_device(device)
    compare_samplers = partial(compare_with_cpu, torch.device(device), 1000)
    cases = [Case("the GPU sampler with every field", compare_samplers, needs=("llguidance",))]
    for name, shape in SHAPES.items():
        cases.append(Case(name, partial(serve, shape, [device])))
    if torch.cuda.device_count() > 1:
        both = partial(serve, _ON_TWO_GPUS, ["cuda:0", "cuda:1"])
        cases.append(Case("a hybrid with experts on two GPUs", both))
    else:
        print("skipped: a hybrid with experts on two GPUs, which needs a second GPU")
    run_cases(cases)


if __name__ == "__main__":
    main()
