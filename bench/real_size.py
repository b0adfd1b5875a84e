"""Measure the start-up time, memory and decode speed of a 9B model in int4 on the CPU.

The model has GLM-4-Voice's shape and random weights. The benchmark writes its 19 GB to a temporary
folder, and removes them afterwards.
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

from bench.glm_shape import (
    EMBEDDING_BYTES,
    HIDDEN_SIZE,
    INTERMEDIATE_SIZE,
    add_folder_flag,
    temporary_checkpoint,
)
from worker import GenerateRequest, ModelWorker
from worker.kernels.library import Kernels, anonymous_memory, library_path
from worker.quantization.linear.native import NativeMatrix
from worker.quantization.scales import bitsandbytes_functions, nf4_scales

_PROMPT_TOKENS = 64
_DECODE_STEPS = 16


def fastest_seconds(work: Callable[[], object], runs: int) -> float:
    """Run `work` several times, and return the shortest time that it took."""
    durations = []
    for _ in range(runs):
        start = time.perf_counter()
        work()
        durations.append(time.perf_counter() - start)
    return min(durations)


def measure_bandwidth() -> float:
    """Return the bytes a second that all threads can sum, from huge pages as the weights have."""
    buffer = anonymous_memory(2 << 30, huge=True)
    values = torch.from_numpy(buffer.view(np.float32)).fill_(1)
    return values.nbytes / fastest_seconds(values.sum, runs=5)


def compare_quantizers() -> None:
    """Print how long Tokenwell and bitsandbytes take to quantize one MLP matrix to NF4."""
    path = library_path()
    assert path is not None
    kernels = Kernels(path, threads=torch.get_num_threads())
    bitsandbytes = bitsandbytes_functions()
    weight = (torch.randn(INTERMEDIATE_SIZE, HIDDEN_SIZE) * 0.01).bfloat16()

    def with_tokenwell() -> None:
        NativeMatrix(kernels, weight, nf4_scales(weight))

    def with_bitsandbytes() -> None:
        bitsandbytes.quantize_4bit(weight, quant_type="nf4", compress_statistics=True)

    print(f"NF4 of one layer, ours: {fastest_seconds(with_tokenwell, runs=3):.3f} s")
    print(f"NF4 of one layer, bitsandbytes: {fastest_seconds(with_bitsandbytes, runs=3):.3f} s")


def measure_decode_rate(worker: ModelWorker) -> float:
    """Return the median tokens per second of three requests, after their first token."""
    rates = []
    for token_id in range(3):  # Each prompt is different, so the prefix cache cannot help.
        request = GenerateRequest(
            input_ids=[token_id] * _PROMPT_TOKENS, max_new_tokens=1 + _DECODE_STEPS, ignore_eos=True
        )
        arrivals = [time.perf_counter() for _ in worker.generate(request)]
        rates.append(_DECODE_STEPS / (arrivals[-1] - arrivals[0]))
    return statistics.median(rates)


def measure_serving(folder: Path) -> None:
    """Load the checkpoint, and print the start-up time, the peak memory and the decode speed."""
    peak_anonymous_bytes = 0
    finished = threading.Event()

    def sample_memory() -> None:
        nonlocal peak_anonymous_bytes
        while not finished.wait(0.05):
            memory = psutil.Process().memory_info()
            peak_anonymous_bytes = max(peak_anonymous_bytes, memory.rss - memory.shared)

    threading.Thread(target=sample_memory, daemon=True).start()
    start = time.perf_counter()
    with ModelWorker(folder, "int4", "cpu", speculation=False, disk_cache=False) as worker:
        print(f"loaded in {time.perf_counter() - start:.0f} s, on the {worker.info.runner} runner")
        rate = measure_decode_rate(worker)
        finished.set()
        bytes_per_token = worker.info.weight_bytes - EMBEDDING_BYTES
    bandwidth = measure_bandwidth()
    print(f"peak anonymous memory {peak_anonymous_bytes / 1e9:.2f} GB; {rate:.2f} tokens/s")
    print(f"weights read at {bytes_per_token * rate / 1e9:.1f} GB/s, of {bandwidth / 1e9:.1f} GB/s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_folder_flag(parser)
    arguments = parser.parse_args()
    for heading, saved_in_nf4 in (("Quantized at load:", False), ("Saved in NF4:", True)):
        print(heading)
        with temporary_checkpoint(arguments.folder, nf4=saved_in_nf4) as folder:
            measure_serving(folder)
    compare_quantizers()


if __name__ == "__main__":
    main()
