"""The devices, memory and cores that this process may use."""

import contextlib
import ctypes
import gc
import importlib
import logging
import math
import os
import platform
import shutil
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from worker.errors import LoadError, summary
from worker.options import format_size

log = logging.getLogger(__name__)

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_CONTEXT_BYTES = 500 << 20  # about what a process takes of a GPU before its first tensor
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


def find_hardware(device: str, max_memory: int | None, gpu_share: float = 1.0) -> Hardware:
    devices = _devices(device)
    if devices[0].type != "cuda":
        free = [free_memory()]
        has_bfloat16 = True
    else:
        # Before any other CUDA call, which would otherwise make a context on GPU 0.
        try:
            torch.cuda.set_device(devices[0])
        except RuntimeError as error:
            reason = summary(error) if torch.cuda.is_available() else _cuda_failure()
            raise LoadError(f"Cannot use {devices[0]}: {reason}.") from error
        sizes = map(torch.cuda.mem_get_info, devices)
        free = [min(left, _part_of(total, gpu_share)) for left, total in sizes]
        _prepare_torch()
        has_bfloat16 = all(torch.cuda.get_device_capability(each)[0] >= 8 for each in devices)
    return Hardware(devices, tuple(min(size, max_memory or size) for size in free), has_bfloat16)


def describe_gpus(hardware: Hardware) -> list[str]:
    """For a bug report."""
    cards = [torch.cuda.get_device_properties(d) for d in hardware.devices if d.type == "cuda"]
    return [
        f"{card.name} (sm_{card.major}{card.minor}, {format_size(card.total_memory)}, "
        f"CUDA {torch.version.cuda})"
        for card in cards
    ]


def _part_of(total: int, share: float) -> int:
    return total if share == 1 else max(1, int(total * share) - _CONTEXT_BYTES)


def _prepare_torch() -> None:
    # cuDNN's attention builds a plan for each new shape, and every decode step has one.
    torch.backends.cuda.enable_cudnn_sdp(False)
    # Some of torch's own operations are Triton kernels, which fail without a C compiler.
    with contextlib.suppress(ImportError, AttributeError):  # older versions have none
        importlib.import_module("torch.backends.python_native").triton.enabled = False


def _devices(name: str) -> tuple[torch.device, ...]:
    if name == "auto":
        name = _default_device()
    if name == "mps" and not torch.backends.mps.is_available():
        raise LoadError("--device mps was asked for, but torch finds no Apple GPU.")
    names = ["cuda:0"] if name == "cuda" else name.split(",")
    for each in names:
        if each.startswith("cuda") and int(each.partition(":")[2]) >= torch.cuda.device_count():
            raise LoadError(f"There is no device {each}: {_gpus_found()}.")
    return tuple(map(torch.device, names))


def _default_device() -> str:
    """Choose CUDA if it works, and say why not if this machine has a GPU."""
    problem = None
    if torch.cuda.device_count():  # this asks NVML, which works with a driver of any age
        if torch.cuda.is_available():
            return "cuda"
        problem = _cuda_failure()
    elif os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1") and _has_nvidia_driver():
        problem = _gpus_found()
    if problem:
        log.warning("This machine has a GPU, but the model will run on the CPU: %s", problem)
    return "cpu"


def _has_nvidia_driver() -> bool:
    return shutil.which("nvidia-smi") is not None or Path("/dev/nvidiactl").exists()


def _gpus_found() -> str:
    if torch.version.cuda is None and torch.version.hip is None:
        return "this is a CPU build of torch"
    return f"torch finds {torch.cuda.device_count()} GPU(s)"


def _cuda_failure() -> str:
    """Explain why torch cannot use the GPUs that it counts."""
    runtime = f"CUDA {torch.version.cuda}" if torch.version.cuda else "ROCm"
    problem = f"torch cannot start {runtime}"
    try:
        torch.cuda.init()
    except RuntimeError as error:
        problem += f" ({summary(error)})"
    return (
        f"{problem}. The usual cause is a driver that is too old for this build of torch: "
        "update the driver, or install a build of torch that matches it"
    )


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
