"""This module finds the devices, the memory and the cores that the process may use."""

import contextlib
import ctypes
import gc
import importlib
import logging
import os
import platform
import shutil
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from worker.errors import LoadError, summarize_error
from worker.options import format_size

log = logging.getLogger(__name__)

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_CUDA_CONTEXT_BYTES = 500 << 20  # A process takes about so much of a GPU before its first tensor.
_FIRST_CAPABILITY_WITH_BFLOAT16 = 8  # This is the major compute capability of Ampere.
_CGROUP = Path("/sys/fs/cgroup")


@dataclass(frozen=True)
class Hardware:
    """These are the devices that a model is loaded on. They are all of one kind."""

    devices: tuple[torch.device, ...]
    budgets: tuple[int, ...]  # Tokenwell may use so many bytes on each device.
    has_bfloat16: bool = True

    @property
    def kind(self) -> str:
        """Return "cpu", "cuda" or "mps"."""
        return self.devices[0].type

    @property
    def name(self) -> str:
        """Return the devices as `--device` spells them, such as "cuda:0,cuda:1"."""
        return ",".join(map(str, self.devices))


def find_hardware(
    device: str, max_memory: int | None, gpu_memory_utilization: float = 1.0
) -> Hardware:
    """Return the devices that `--device` names, each with its memory budget."""
    devices = _parse_devices(device)
    if devices[0].type == "cuda":
        _select_gpu(devices[0])
        budgets = [_gpu_budget(gpu, gpu_memory_utilization) for gpu in devices]
        _disable_unwanted_cuda_kernels()
        has_bfloat16 = all(map(_supports_bfloat16, devices))
    else:
        budgets = [free_memory()]
        has_bfloat16 = True
    if max_memory:
        budgets = [min(budget, max_memory) for budget in budgets]
    return Hardware(devices, tuple(budgets), has_bfloat16)


def describe_gpus(hardware: Hardware) -> list[str]:
    """Describe each GPU in one line, for a bug report."""
    descriptions = []
    for device in hardware.devices:
        if device.type == "cuda":
            gpu = torch.cuda.get_device_properties(device)
            descriptions.append(
                f"{gpu.name} (sm_{gpu.major}{gpu.minor}, {format_size(gpu.total_memory)}, "
                f"CUDA {torch.version.cuda})"
            )
    return descriptions


def _select_gpu(device: torch.device) -> None:
    """Make a GPU the current one. Any CUDA call before this would create a context on GPU 0."""
    try:
        torch.cuda.set_device(device)
    except RuntimeError as error:
        reason = summarize_error(error) if torch.cuda.is_available() else _explain_cuda_failure()
        raise LoadError(f"Cannot use {device}: {reason}.") from error


def _gpu_budget(device: torch.device, utilization: float) -> int:
    """Return a GPU's free memory, within the given share of its whole memory."""
    free, total = torch.cuda.mem_get_info(device)
    if utilization == 1:
        return min(free, total)
    allowed = int(total * utilization) - _CUDA_CONTEXT_BYTES
    return min(free, max(1, allowed))


def _supports_bfloat16(device: torch.device) -> bool:
    major, _ = torch.cuda.get_device_capability(device)
    return major >= _FIRST_CAPABILITY_WITH_BFLOAT16


def _disable_unwanted_cuda_kernels() -> None:
    # cuDNN's attention builds a plan for each new shape, and every decode step has a new shape.
    torch.backends.cuda.enable_cudnn_sdp(False)
    # Some of torch's own operations are Triton kernels, which fail without a C compiler.
    with contextlib.suppress(ImportError, AttributeError):  # Older versions of torch have none.
        importlib.import_module("torch.backends.python_native").triton.enabled = False


def _parse_devices(option: str) -> tuple[torch.device, ...]:
    """Return the devices that the value of `--device` names, or raise LoadError for absent ones."""
    if option == "auto":
        option = _default_device()
    if option == "cuda":
        option = "cuda:0"
    if option == "mps" and not torch.backends.mps.is_available():
        raise LoadError("--device mps was asked for, but torch finds no Apple GPU.")
    names = option.split(",")
    for name in names:
        kind, _, index = name.partition(":")
        if kind == "cuda" and int(index) >= torch.cuda.device_count():
            raise LoadError(f"There is no device {name}: {_explain_gpu_count()}.")
    return tuple(map(torch.device, names))


def _default_device() -> str:
    """Choose CUDA if it works, and say why not if this machine has a GPU."""
    problem = None
    gpus_are_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if torch.cuda.device_count():  # This asks NVML, which works with a driver of any age.
        if torch.cuda.is_available():
            return "cuda"
        problem = _explain_cuda_failure()
    elif not gpus_are_hidden and _has_nvidia_driver():
        problem = _explain_gpu_count()
    if problem:
        log.warning("This machine has a GPU, but the model will run on the CPU: %s", problem)
    return "cpu"


def _has_nvidia_driver() -> bool:
    return shutil.which("nvidia-smi") is not None or Path("/dev/nvidiactl").exists()


def _explain_gpu_count() -> str:
    if torch.version.cuda is None and torch.version.hip is None:
        return "this is a CPU build of torch"
    return f"torch finds {torch.cuda.device_count()} GPU(s)"


def _explain_cuda_failure() -> str:
    """Explain why torch cannot use the GPUs that it counts."""
    runtime = f"CUDA {torch.version.cuda}" if torch.version.cuda else "ROCm"
    problem = f"torch cannot start {runtime}"
    try:
        torch.cuda.init()
    except RuntimeError as error:
        problem += f" ({summarize_error(error)})"
    return (
        f"{problem}. The usual cause is a driver that is too old for this build of torch: "
        "update the driver, or install a build of torch that matches it"
    )


def free_memory(cgroup: Path = _CGROUP) -> int:
    """Return the bytes of host memory that are available, within a container's limit."""
    available = int(psutil.virtual_memory().available)
    # The first file is that of cgroup v2, and the second that of v1.
    for file in ("memory.max", "memory/memory.limit_in_bytes"):
        limit = _read_integers(cgroup / file)
        if limit:
            return min(available, limit[0] - psutil.Process().memory_info().rss)
    return available


def release_memory() -> None:
    """Give back the memory that Python, torch and the C library keep of objects that are gone."""
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    trim_heap()


def trim_heap() -> None:
    """Return glibc's freed memory to the system. Ever larger tensors never fit in its gaps."""
    if _GLIBC:
        _GLIBC.malloc_trim(0)


def default_threads(cgroup: Path = _CGROUP) -> int:
    """Return the number of physical cores, within the affinity mask and a container's quota."""
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    allowed_cores = _cores_in_cpu_quota(cgroup)
    if allowed_cores is None:
        return cores
    return min(cores, allowed_cores)


def _cores_in_cpu_quota(cgroup: Path) -> int | None:
    """Return how many whole cores a container may keep busy, or None if it has no quota."""
    values = _read_integers(cgroup / "cpu.max")
    if not values:  # In cgroup v1, the quota and its period have a file each.
        values = _read_integers(cgroup / "cpu/cpu.cfs_quota_us")
        values += _read_integers(cgroup / "cpu/cpu.cfs_period_us")
    if len(values) != 2:
        return None
    quota, period = values
    if quota <= 0:
        return None
    return max(1, quota // period)


def _read_integers(path: Path) -> list[int]:
    """Return the integers in a cgroup file, or none if the file is absent or says "max"."""
    try:
        return [int(word) for word in path.read_text().split()]
    except (OSError, ValueError):
        return []
