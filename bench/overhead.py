"""Measure the engine's own cost per token as prompts, outputs and the queue grow. No model runs."""

import random
import threading
import time
from collections.abc import Mapping

import numpy as np
from transformers import AutoTokenizer

from worker.engine.batch import ForwardBatch, ForwardOutput
from worker.engine.engine import Engine
from worker.engine.request import EngineRequest
from worker.engine.runner import RunnerTraits
from worker.kv_cache.spec import KVCacheLayout
from worker.options import DEFAULT_MODEL, WorkerOptions
from worker.sampling.cpu import CpuLogits
from worker.sampling.params import StopConditions
from worker.sequence import SequenceInfo
from worker.tokenizer import Tokenizer


class _FreeRunner:
    """This runner computes nothing, and returns the same random logits at every step."""

    name = "free"
    traits = RunnerTraits(cache_layout=KVCacheLayout(), chunked_prefill=True)

    def __init__(self, vocabulary: int) -> None:
        self._rows = np.random.default_rng(0).standard_normal((64, vocabulary), np.float32)

    def run(self, batch: ForwardBatch) -> ForwardOutput:
        return ForwardOutput(CpuLogits(self._rows))

    def lookup_prefix(self, sequence: SequenceInfo, limit: int) -> int:
        return 0

    def copy_page(self, source: int, target: int) -> None:
        pass

    def copy_state(self, source: int, target: int) -> None:
        pass

    def commit_drafts(self, num_valid: Mapping[SequenceInfo, int]) -> None:
        pass

    def forget(self, sequence: SequenceInfo) -> None:
        pass


def microseconds(tokenizer: Tokenizer, prompt: int, output: int, queue: int) -> float:
    engine = Engine(_FreeRunner(tokenizer.vocab_size), 1 << 16, tokenizer.decode, WorkerOptions())
    prompts = [random.choices(range(tokenizer.vocab_size), k=prompt) for _ in range(32 + queue)]
    requests = [
        EngineRequest(ids, output, stopping=StopConditions(strings=("\n\nUser:", "###")))
        for ids in prompts
    ]
    streams = [engine.submit([request])[0] for request in requests]
    thread = threading.Thread(target=engine.run)
    start = time.perf_counter()
    thread.start()
    while (stats := engine.stats()).running or stats.waiting:
        time.sleep(0.005)
    seconds = time.perf_counter() - start
    engine.stop("done")
    return 1e6 * seconds / sum(len(list(stream)) for stream in streams)


def main() -> None:
    hf_tokenizer = AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    tokenizer = Tokenizer(hf_tokenizer, len(hf_tokenizer))
    for shape in ((64, 64, 64), (640, 64, 64), (64, 640, 64), (64, 64, 640), (640, 640, 640)):
        cost = min(microseconds(tokenizer, *shape) for _ in range(3))
        print("prompt {}, output {}, queue {}:".format(*shape), f"{cost:.1f} us per new token")


if __name__ == "__main__":
    main()
