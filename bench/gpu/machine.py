"""Describe the GPU and the packages, and measure the GPU's memory bandwidth."""

import importlib.metadata
import sys
import time

import torch

from bench.gpu.cases import stage_flags

_PACKAGES = ("torch", "triton", "transformers", "bitsandbytes")
_MAX_SUMMED_BYTES = 4 << 30


def measure_bandwidth(device: str) -> float:
    """Return the device's memory bandwidth in bytes a second, from the fastest of several sums."""
    free_bytes, _ = torch.cuda.mem_get_info(device)
    values = torch.ones(min(_MAX_SUMMED_BYTES, free_bytes // 8) // 4, device=device)
    durations = []
    for _ in range(10):
        start = time.perf_counter()
        values.sum().item()
        durations.append(time.perf_counter() - start)
    return values.nbytes / min(durations)


def main() -> None:
    flags = stage_flags()
    for package in _PACKAGES:
        try:
            print(package, importlib.metadata.version(package))
        except importlib.metadata.PackageNotFoundError:
            print(package, "is missing")
    if torch.cuda.device_count() == 0:
        sys.exit("torch sees no GPU. --rehearse tries this command on simulated ones.")
    card = torch.cuda.get_device_properties(flags.device)
    print(
        f"{card.name}, sm_{card.major}{card.minor}, {card.multi_processor_count} multiprocessors, "
        f"{card.total_memory / 1e9:.0f} GB, one of {torch.cuda.device_count()}"
    )
    if flags.rehearse:
        print(
            "This is a rehearsal. The GPUs are simulated, so no time in this report means anything."
        )


if __name__ == "__main__":
    main()
