"""These options say how a model is loaded and run. The server's flags extend them."""

import re
from pathlib import Path
from typing import Annotated, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    PositiveInt,
    TypeAdapter,
    ValidationError,
)

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
DEFAULT_CALIBRATION_TOKENS = 8192
# These are the bits that a weight takes in the CPU's kernels, with its share of a scale.
NF4_BITS = 4.25
INT8_BITS = 8.25
DEFAULT_HEAD_BITS = 8

_DTYPE_ALIASES = {
    "fp32": "float32",
    "f32": "float32",
    "float": "float32",
    "fp16": "float16",
    "f16": "float16",
    "half": "float16",
    "bf16": "bfloat16",
    "nf4": "int4",
}
_KILOTOKENS = re.compile(r"\s*(\d+(?:\.\d+)?) ?[kK]\s*")  # Examples are "8k" and "1.5 K".
_HOST = re.compile(r"([\w.-]+|\[[0-9a-f:]+\])(:\d+)?")
_DEVICES = re.compile(r"auto|cpu|mps|cuda|cuda:\d+(,cuda:\d+)*")


def _to_lowercase(value: object) -> object:
    if isinstance(value, str):
        return value.strip().lower()
    return value


def _parse_dtype(value: object) -> str:
    """Return the canonical name of a dtype that is given by any name, or as a `torch.dtype`."""
    name = str(value).strip().lower().removeprefix("torch.")
    return _DTYPE_ALIASES.get(name, name)


def _parse_token_count(value: object) -> object:
    """Expand a count such as "8k", in which k is 1,024. Pydantic reads any other value."""
    match = _KILOTOKENS.fullmatch(str(value))
    if match is None:
        return value
    return int(float(match[1]) * 1024)


def _parse_device(value: object) -> str:
    name = str(value).lower().replace(" ", "")
    if not _DEVICES.fullmatch(name):
        raise ValueError("use auto, cpu, cuda, cuda:N, a list such as cuda:0,cuda:1, or mps")
    devices = name.split(",")
    if len(set(devices)) < len(devices):
        raise ValueError("a device is listed twice")
    return name


def _parse_lora_adapters(value: object) -> list[str]:
    """Return a NAME=PATH entry for each adapter in a list, a dict or a comma-separated string."""
    if isinstance(value, dict):
        entries = [f"{name}={path}" for name, path in value.items()]
    elif isinstance(value, list | tuple):
        entries = list(map(str, value))
    else:
        entries = str(value).split(",")

    names = set()
    adapters = []
    for entry in entries:
        name, _, path = map(str.strip, entry.partition("="))
        if not name or not path:
            raise ValueError("use NAME=PATH")
        names.add(name)
        adapters.append(f"{name}={path}")
    if len(names) < len(adapters):
        raise ValueError("a name is given twice")
    return adapters


def _parse_hosts(value: object) -> list[str]:
    """Return the hosts in a list or a comma-separated string. Each may have a port."""
    entries = value if isinstance(value, list | tuple) else str(value).replace(",", " ").split()
    hosts = [str(entry).lower() for entry in entries]
    if not all(map(_HOST.fullmatch, hosts)):
        raise ValueError("use names such as example.com or 10.0.0.5:8080, with no scheme or path")
    return hosts


class _StrictByteSize(ByteSize):
    """This extends pydantic's parser of sizes with Kubernetes' units, such as 8Gi.

    The pattern is anchored at its end, because pydantic would read 1,5GB as one byte.
    """

    byte_sizes = ByteSize.byte_sizes | {"ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}
    byte_string_pattern = ByteSize.byte_string_pattern + r"\s*$"


def byte_size_validator(least_without_unit: int) -> BeforeValidator:
    """Return a validator that reads a size such as 20GB as a number of bytes.

    A bare number is bytes. One below `least_without_unit` is refused, because its unit must have
    been forgotten.
    """

    def parse_size(value: object) -> int:
        try:
            num_bytes = int(TypeAdapter(_StrictByteSize).validate_python(value))
        except ValidationError:
            raise ValueError("use a size such as 512MB, 20GB or 8GiB") from None
        has_unit = str(value).strip()[-1].isalpha()
        if num_bytes < least_without_unit and not has_unit:
            raise ValueError(f"{value} needs a unit, as in {value}MB or {value}GB")
        return num_bytes

    return BeforeValidator(parse_size)


def format_size(num_bytes: float) -> str:
    """Return a number of bytes in decimal units, such as "1.5 GB"."""
    for unit, bytes_per_unit in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if num_bytes >= bytes_per_unit:
            return f"{num_bytes / bytes_per_unit:.1f} {unit}"
    return f"{num_bytes:.0f} bytes"


# A number of tokens may be written with a k, as in 8k.
TokenCount = Annotated[int, BeforeValidator(_parse_token_count)]
Dtype = Literal["auto", "float32", "float16", "bfloat16", "int8", "int4"]
Task = Literal["generate", "embed", "rerank"]


class WorkerOptions(BaseModel):
    """These options configure a `ModelWorker`. Each is also a flag of the server."""

    model_config = ConfigDict(extra="forbid", protected_namespaces=())

    model_path: Annotated[str, BeforeValidator(str)] = Field(
        DEFAULT_MODEL, description="Hub id or folder of a checkpoint or an adapter, or a GGUF file."
    )
    revision: str | None = Field(None, description="Branch, tag or commit of a hub id.")
    tokenizer: Annotated[str, BeforeValidator(str)] | None = Field(
        None, description="Hub id or folder of the tokenizer. Default: the checkpoint's."
    )
    lora: Annotated[list[str], BeforeValidator(_parse_lora_adapters)] = Field(
        [], description="NAME=PATH of a LoRA adapter. A request chooses it by `model`. Repeatable."
    )
    lora_dir: Path | None = Field(
        None, description="Folder from which clients may load adapters while the server runs."
    )
    task: Annotated[Literal["auto"] | Task, BeforeValidator(_to_lowercase)] = Field(
        "auto", description="generate, embed, rerank, or auto, which asks the checkpoint."
    )
    pooling: Annotated[Literal["mean", "cls", "last"], BeforeValidator(_to_lowercase)] | None = (
        Field(None, description="mean, cls or last, for an embedder. Default: the checkpoint's.")
    )
    dtype: Annotated[Dtype, BeforeValidator(_parse_dtype)] = Field(
        "auto", description="auto, float32, float16 (or half), bfloat16, int8 or int4."
    )
    device: Annotated[str, BeforeValidator(_parse_device)] = Field(
        "auto", description="auto, cpu, cuda, cuda:N, a list such as cuda:0,cuda:1, or mps."
    )
    trust_remote_code: bool = Field(
        True, description="Run the Python code that comes with the checkpoint."
    )
    max_memory: Annotated[PositiveInt, byte_size_validator(1_000_000)] | None = Field(
        None, description="Budget for weights and cache on each device. Default: what is free."
    )
    gpu_memory_utilization: float = Field(
        1.0, gt=0, le=1, description="Largest fraction of each GPU's total memory to use."
    )
    kv_cache_size: Annotated[PositiveInt, byte_size_validator(1024)] | None = Field(
        None, description="Memory for the KV cache. Default: four contexts, or what a GPU has."
    )
    kv_cache_dtype: Annotated[Literal["auto", "int8"], BeforeValidator(_to_lowercase)] = Field(
        "auto", description="auto, or int8, which holds nearly twice the tokens in the same memory."
    )
    max_model_len: TokenCount | None = Field(
        None, ge=2, description="Context length in tokens, such as 8k. Default: the checkpoint's."
    )
    max_batch_size: PositiveInt = Field(32, description="Most sequences that run in one batch.")
    max_step_tokens: TokenCount = Field(
        512, ge=1, description="Most prompt tokens in one step (chunked prefill)."
    )
    max_pause: float = Field(
        0.15,
        gt=0,
        allow_inf_nan=False,
        description="Target seconds for a step while replies stream. More speeds up prefill.",
    )
    speculation: bool = Field(True, description="Use speculative decoding.")
    draft_model: Annotated[str, BeforeValidator(str)] | None = Field(
        None, description="Draft model for speculative decoding. It needs the same tokenizer."
    )
    mtp: bool = Field(
        True, description="Draft with the checkpoint's multi-token prediction layer, on a CPU."
    )
    max_queue: PositiveInt = Field(
        1024, description="Most sequences that may wait to join the batch."
    )
    threads: PositiveInt | None = Field(
        None, description="Compute threads. Default: the physical cores, within any CPU quota."
    )
    runner: Annotated[Literal["auto", "fused", "generic"], BeforeValidator(_to_lowercase)] = Field(
        "auto", description="fused, generic, or auto, which uses fused if it matches the model."
    )
    kernels: Annotated[str, BeforeValidator(_to_lowercase)] = Field(
        "auto", description="CPU kernels: auto, an instruction set, torch or bitsandbytes."
    )
    startup_checks: bool = Field(
        True, description="Compare each fast path with the model's own forward pass at start-up."
    )
    disk_cache: bool = Field(
        True, description="Keep packed weights and the checks' results on disk, for faster starts."
    )
    disk_cache_dir: Path | None = Field(
        None, description="Folder of that cache. Default: assets/tokenwell in Hugging Face's cache."
    )
    disk_cache_size: Annotated[PositiveInt, byte_size_validator(1_000_000)] = Field(
        20_000_000_000, description="Most disk space that the cache takes."
    )
    max_images: int = Field(32, ge=0, description="Most images in a request. 0 loads no tower.")
    max_image_size: Annotated[PositiveInt, byte_size_validator(1024)] = Field(
        20_000_000, description="Largest image file."
    )
    max_image_pixels: PositiveInt = Field(64_000_000, description="Most pixels in an image.")
    image_hosts: Annotated[list[str], BeforeValidator(_parse_hosts)] = Field(
        [], description="Hosts from which images may be fetched, with commas. Default: none."
    )
    chat_template: Path | None = Field(
        None, description="Jinja file that replaces the model's chat template."
    )
    allow_control_tokens: bool = Field(
        False, description="Read control tokens typed in chat messages as control tokens."
    )
