"""The devices, memory and cores that this process may use."""

import ctypes
import gc
import logging
import math
import os
import platform
import shutil
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from worker.errors import LoadError

log = logging.getLogger(__name__)

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_CGROUP = Path("/sys/fs/cgroup")


@dataclass(frozen=True)
class Hardware:
    devices: tuple[torch.device, ...]
    budgets: tuple[int, ...]  # bytes on each device
    has_bfloat16: bool = True

    @property
    def kind(self) -> str:
        return self.devices[0].type

    @property
    def name(self) -> str:
        return ",".join(map(str, self.devices))


def find_hardware(device: str, max_memory: int | None) -> Hardware:
    devices = _devices(device)
    if devices[0].type != "cuda":
        free = [free_memory()]
        has_bfloat16 = True
    else:
        # Before any other CUDA call, which would otherwise make a context on GPU 0.
        torch.cuda.set_device(devices[0])
        free = [torch.cuda.mem_get_info(each)[0] for each in devices]
        has_bfloat16 = all(torch.cuda.get_device_capability(each)[0] >= 8 for each in devices)
    return Hardware(devices, tuple(min(size, max_memory or size) for size in free), has_bfloat16)


def _devices(name: str) -> tuple[torch.device, ...]:
    count = torch.cuda.device_count() if name == "auto" or "cuda" in name else 0
    cpu_build = torch.version.cuda is None and torch.version.hip is None
    if name == "auto":
        if cpu_build and (shutil.which("nvidia-smi") or Path("/dev/nvidiactl").exists()):
            log.warning(
                "This machine has an NVIDIA GPU, but torch is a CPU build and cannot use it"
            )
        name = "cuda" if count and torch.cuda.is_available() else "cpu"
    if name == "mps" and not torch.backends.mps.is_available():
        raise LoadError("--device mps was asked for, but torch finds no Apple GPU.")
    names = ["cuda:0"] if name == "cuda" else name.split(",")
    for each in names:
        if each.startswith("cuda") and int(each.partition(":")[2]) >= count:
            why = "this is a CPU build of torch" if cpu_build else f"torch finds {count} GPU(s)"
            raise LoadError(f"There is no device {each}: {why}.")
    return tuple(map(torch.device, names))


def free_memory(cgroup: Path = _CGROUP) -> int:
    """What the machine has available, within a container's limit."""
    limit = _numbers(cgroup / "memory.max") or _numbers(cgroup / "memory/memory.limit_in_bytes")
    available = int(psutil.virtual_memory().available)
    return min(available, limit[0] - psutil.Process().memory_info().rss) if limit else available


def release_memory() -> None:
    """Give back what Python, torch and the C library keep of objects that are gone."""
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    trim_heap()


def trim_heap() -> None:
    """glibc keeps freed memory, and ever larger tensors never fit in its gaps."""
    if _GLIBC:
        _GLIBC.malloc_trim(0)


def default_threads(cgroup: Path = _CGROUP) -> int:
    """The physical cores, within the affinity mask and a container's quota."""
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    quota = _numbers(cgroup / "cpu.max") or [
        *_numbers(cgroup / "cpu/cpu.cfs_quota_us"),
        *_numbers(cgroup / "cpu/cpu.cfs_period_us"),
    ]
    if len(quota) == 2 and quota[0] > 0:
        cores = min(cores, max(1, math.floor(quota[0] / quota[1])))
    return cores


def _numbers(path: Path) -> list[int]:
    try:
        return [int(word) for word in path.read_text().split()]
    except (OSError, ValueError):  # no such file, or "max"
        return []
