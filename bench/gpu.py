"""GLM-4-Voice's shape on a GPU, beside a `generate` thread for each request.

Both run in this process, one after the other, with GLM-4-Voice's own sampling settings.
"""

import argparse
import random
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch

from bench import plain
from bench.glm_shape import VOCABULARY, WIDTH, add_folder_flag, temporary_checkpoint
from worker import GenerateRequest, ModelWorker
from worker.loading.hardware import release_memory

_SAMPLING = {"temperature": 0.2, "top_p": 0.8}
_TARGETS = {1: 3, 32: 30}  # times the baseline
_SPEECH = 18.75  # tokens/s


@dataclass(frozen=True)
class Result:
    system: str
    clients: int
    tokens: int
    rate: float  # tokens/s of all streams, with the prefill
    slowest: float  # tokens/s of a stream, after its first token
    weight_bytes: int = 0


def measure(
    folder: Path, dtype: str, device: str, clients: list[int], prompt: int, new: int
) -> list[Result]:
    def run(
        system: str, stream: Callable[[list[int]], Iterable[object]], size: int
    ) -> list[Result]:
        def arrivals(_: int) -> list[float]:
            return [time.perf_counter() for _ in stream(random.choices(range(2, 256), k=prompt))]

        arrivals(0)
        results = []
        for count in clients:
            with ThreadPoolExecutor(count) as pool:
                start, times = time.perf_counter(), list(pool.map(arrivals, range(count)))
            tokens, end = sum(map(len, times)), max(each[-1] for each in times)
            slowest = min((len(each) - 1) / (each[-1] - each[0]) for each in times)
            results.append(Result(system, count, tokens, tokens / (end - start), slowest, size))
        return results

    with ModelWorker(folder, dtype, device) as worker:
        for check in worker.info.checks:
            print(f"{dtype}: {check.name}: {'yes' if check.passed else 'NO'} ({check.detail})")
        fields = {"max_new_tokens": new, "ignore_eos": True, **_SAMPLING}
        ours = run(
            "tokenwell",
            lambda ids: worker.generate(GenerateRequest.parse({"input_ids": ids, **fields})),
            worker.info.weight_bytes,
        )
    model = plain.load(str(folder), dtype, device)
    model.generation_config.update(do_sample=True, **_SAMPLING)
    return ours + run("generate", lambda ids: plain.stream(model, ids, new), 0)


def bandwidth(device: str) -> float:
    """Bytes a second: the best of several sums over 2 GB."""
    values, times = torch.ones(1 << 29, device=device), []
    for _ in range(10):
        start = time.perf_counter()
        values.sum().item()
        times.append(time.perf_counter() - start)
    return values.nbytes / min(times)


def report(dtype: str, results: list[Result], limit: float) -> None:
    half = len(results) // 2
    for ours, theirs in zip(results[:half], results[half:], strict=True):
        read = (ours.weight_bytes - 2 * VOCABULARY * WIDTH) * ours.slowest  # not the embedding
        print(
            f"{dtype}, {ours.clients} clients: {ours.rate:.1f} against {theirs.rate:.1f} tokens/s, "
            f"{ours.rate / theirs.rate:.1f}x (target {_TARGETS[ours.clients]}x); slowest stream "
            f"{ours.slowest:.1f} (speech needs {_SPEECH}); weights read at {read / limit:.0%} "
            f"of {limit / 1e9:.0f} GB/s",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--dtypes", nargs="+", default=["int4", "bfloat16"])
    parser.add_argument("--new-tokens", type=int, default=64)
    add_folder_flag(parser)
    arguments = parser.parse_args()
    limit = bandwidth(arguments.device)
    with temporary_checkpoint(arguments.folder) as folder:
        for dtype in arguments.dtypes:
            release_memory()
            results = measure(
                folder, dtype, arguments.device, [*_TARGETS], 64, arguments.new_tokens
            )
            report(dtype, results, limit)


if __name__ == "__main__":
    main()
