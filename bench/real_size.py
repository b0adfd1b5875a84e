"""Random weights in GLM-4-Voice's shape, in int4: peak memory, and decode against bandwidth.

Writes 19 GB to a temporary folder, and removes it.
"""

import argparse
import statistics
import threading
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import psutil
import torch

from bench.glm_shape import FFN, VOCABULARY, WIDTH, add_folder_flag, temporary_checkpoint
from worker import GenerateRequest, ModelWorker
from worker.kernels.library import Kernels, anonymous_memory, library_path
from worker.quantization import scales as quantize
from worker.quantization.linear.matrix import NativeMatrix


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def bandwidth() -> float:
    """The best of several sums over 2 GB, on all threads, with the pages that weights get."""
    values = torch.from_numpy(anonymous_memory(2 << 30, huge=True).view(np.float32)).fill_(1)
    return values.nbytes / min(seconds(values.sum) for _ in range(5))


def compare_quantisers() -> None:
    path, weight = library_path(), (torch.randn(FFN, WIDTH) * 0.01).bfloat16()
    assert path is not None
    kernels, bnb = Kernels(path, threads=torch.get_num_threads()), quantize.bitsandbytes_functions()
    for name, work in (
        ("ours", lambda: NativeMatrix(kernels, weight, quantize.nf4(weight))),
        (
            "bitsandbytes",
            lambda: bnb.quantize_4bit(weight, quant_type="nf4", compress_statistics=True),
        ),
    ):
        print(f"NF4 of one layer, {name}: {min(seconds(work) for _ in range(3)):.3f} s")


def serve(folder: Path) -> None:
    peak, done = 0, threading.Event()

    def watch() -> None:
        nonlocal peak
        while not done.wait(0.05):
            memory = psutil.Process().memory_info()
            peak = max(peak, memory.rss - memory.shared)

    threading.Thread(target=watch, daemon=True).start()
    start = time.perf_counter()
    with ModelWorker(folder, "int4", "cpu", speculation=False) as worker:
        print(f"loaded in {time.perf_counter() - start:.0f} s, on the {worker.info.runner} runner")
        rates = []
        for first in range(3):
            request = GenerateRequest(input_ids=[first] * 64, max_new_tokens=17, ignore_eos=True)
            arrivals = [time.perf_counter() for _ in worker.generate(request)]
            rates.append(16 / (arrivals[-1] - arrivals[0]))
        done.set()
        read = worker.info.weight_bytes - 2 * VOCABULARY * WIDTH  # all but the embedding
    rate, limit = statistics.median(rates), bandwidth()
    print(f"peak anonymous memory {peak / 1e9:.2f} GB; {rate:.2f} tokens/s")
    print(f"weights read at {read * rate / 1e9:.1f} GB/s, of {limit / 1e9:.1f} GB/s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_folder_flag(parser)
    for nf4 in (False, True):
        print("Saved in NF4:" if nf4 else "Quantised at load:")
        with temporary_checkpoint(parser.parse_args().folder, nf4) as folder:
            serve(folder)
    compare_quantisers()


if __name__ == "__main__":
    main()
