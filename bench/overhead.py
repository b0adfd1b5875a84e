"""The engine's own cost per token as prompts, outputs and the queue grow. No model runs."""

import random
import threading
import time

import numpy as np
from transformers import AutoTokenizer

from worker.engine.draws import Rows
from worker.engine.host_rows import HostRows
from worker.engine.job import Job, Stopping
from worker.engine.loop import Engine
from worker.engine.sequence import Sequence
from worker.engine.step import Chunk, Scorer, Traits
from worker.intake.codec import Codec
from worker.options import DEFAULT_MODEL, WorkerOptions


class _FreeRunner:
    name = "free"
    traits = Traits(paged=True, chunked=True)

    def __init__(self, vocabulary: int) -> None:
        self._rows = np.random.default_rng(0).standard_normal((64, vocabulary), np.float32)

    def run(self, chunks: list[Chunk], scorer: Scorer) -> Rows:
        return HostRows(self._rows)

    def reusable(self, sequence: Sequence, limit: int) -> int:
        return 0

    def copy_page(self, source: int, target: int) -> None:
        pass

    def forget(self, sequence: Sequence) -> None:
        pass


def microseconds(codec: Codec, prompt: int, output: int, queue: int) -> float:
    engine = Engine(_FreeRunner(codec.vocabulary), 1 << 16, codec.decode, WorkerOptions())
    prompts = [random.choices(range(codec.vocabulary), k=prompt) for _ in range(32 + queue)]
    jobs = [Job(ids, output, stopping=Stopping(strings=("\n\nUser:", "###"))) for ids in prompts]
    streams = [engine.submit([job])[0] for job in jobs]
    thread = threading.Thread(target=engine.run)
    start = time.perf_counter()
    thread.start()
    while (load := engine.load()).running or load.waiting:
        time.sleep(0.005)
    seconds = time.perf_counter() - start
    engine.stop("done")
    return 1e6 * seconds / sum(len(list(stream)) for stream in streams)


def main() -> None:
    tokenizer = AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    codec = Codec(tokenizer, len(tokenizer))
    for shape in ((64, 64, 64), (640, 64, 64), (64, 640, 64), (64, 64, 640), (640, 640, 640)):
        cost = min(microseconds(codec, *shape) for _ in range(3))
        print("prompt {}, output {}, queue {}:".format(*shape), f"{cost:.1f} us per new token")


if __name__ == "__main__":
    main()
