"""How a model is loaded and run. The server's flags extend these."""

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

_DTYPE_ALIASES = {
    **dict.fromkeys(["fp32", "f32", "float"], "float32"),
    **dict.fromkeys(["fp16", "f16", "half"], "float16"),
    "bf16": "bfloat16",
    "nf4": "int4",
}


def _lower(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def _dtype(value: object) -> object:
    name = str(value).strip().lower().removeprefix("torch.")
    return _DTYPE_ALIASES.get(name, name)


def _tokens(value: object) -> object:
    thousands = re.fullmatch(r"\s*(\d+(?:\.\d+)?) ?[kK]\s*", str(value))
    return int(float(thousands[1]) * 1024) if thousands else value


def _device(value: object) -> str:
    name = str(value).lower().replace(" ", "")
    if not re.fullmatch(r"auto|cpu|mps|cuda|cuda:\d+(,cuda:\d+)*", name):
        raise ValueError("use auto, cpu, cuda, cuda:N, a list such as cuda:0,cuda:1, or mps")
    if len(set(name.split(","))) <= name.count(","):
        raise ValueError("a device is listed twice")
    return name


def _adapters(value: object) -> list[str]:
    """Also a dictionary, or one text with commas."""
    if isinstance(value, dict):
        value = [f"{name}={path}" for name, path in value.items()]
    items = value if isinstance(value, list | tuple) else str(value).split(",")
    pairs = [[part.strip() for part in str(item).split("=", 1)] for item in items]
    if not all(len(pair) == 2 and all(pair) for pair in pairs):
        raise ValueError("use NAME=PATH")
    if len({name for name, _ in pairs}) < len(pairs):
        raise ValueError("a name is given twice")
    return ["=".join(pair) for pair in pairs]


class _Bytes(ByteSize):
    # Also Kubernetes' 8Gi. Anchored, because pydantic would read 1,5GB as one byte.
    byte_sizes = ByteSize.byte_sizes | {f"{u}i": ByteSize.byte_sizes[f"{u}ib"] for u in "kmgt"}
    byte_string_pattern = ByteSize.byte_string_pattern + r"\s*$"


def size(least_without_unit: int) -> BeforeValidator:
    """A bare number is bytes, unless it is so small that a unit must have been forgotten."""

    def read(value: object) -> int:
        try:
            count = int(TypeAdapter(_Bytes).validate_python(value))
        except ValidationError:
            raise ValueError("use a size such as 512MB, 20GB or 8GiB") from None
        if count < least_without_unit and not str(value).strip()[-1].isalpha():
            raise ValueError(f"{value} needs a unit, as in {value}MB or {value}GB")
        return count

    return BeforeValidator(read)


def format_size(count: float) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count:.0f} bytes"


Tokens = Annotated[int, BeforeValidator(_tokens)]
Dtype = Literal["auto", "float32", "float16", "bfloat16", "int8", "int4"]


class WorkerOptions(BaseModel):
    model_config = ConfigDict(extra="forbid", protected_namespaces=())

    model_path: Annotated[str, BeforeValidator(str)] = Field(
        DEFAULT_MODEL, description="Hub id or folder of the checkpoint, or of an adapter."
    )
    revision: str | None = Field(None, description="Branch, tag or commit of a hub id.")
    tokenizer: Annotated[str, BeforeValidator(str)] | None = Field(
        None, description="Hub id or folder of the tokenizer. Default: the checkpoint's."
    )
    lora: Annotated[list[str], BeforeValidator(_adapters)] = Field(
        [], description="NAME=PATH of a LoRA adapter, which `model` chooses. Repeatable."
    )
    dtype: Annotated[Dtype, BeforeValidator(_dtype)] = Field(
        "auto", description="auto, float32, float16 (or half), bfloat16, int8 or int4."
    )
    device: Annotated[str, BeforeValidator(_device)] = Field(
        "auto", description="auto, cpu, cuda, cuda:N, a list such as cuda:0,cuda:1, or mps."
    )
    trust_remote_code: bool = Field(True, description="Run the checkpoint's own code.")
    max_memory: Annotated[PositiveInt, size(1_000_000)] | None = Field(
        None, description="Budget for weights and cache on each device. Default: what is free."
    )
    gpu_memory_utilization: float = Field(
        1.0, gt=0, le=1, description="Most of each GPU's whole memory to take, as a share."
    )
    kv_cache_size: Annotated[PositiveInt, size(1024)] | None = Field(
        None, description="Memory for cached keys and values. Default: four full contexts."
    )
    max_model_len: Tokens | None = Field(
        None, ge=2, description="Context length in tokens, such as 8k. Default: the checkpoint's."
    )
    max_batch_size: PositiveInt = Field(32, description="Sequences that run at once.")
    max_step_tokens: Tokens = Field(512, ge=1, description="Prompt tokens in one step, at most.")
    max_pause: float = Field(
        0.15,
        gt=0,
        allow_inf_nan=False,
        description="Seconds that a step with live streams aims at. More gets prompts in sooner.",
    )
    speculation: bool = Field(True, description="Check guessed tokens, several in one step.")
    draft_model: Annotated[str, BeforeValidator(str)] | None = Field(
        None, description="A small model with the same tokenizer, that guesses tokens."
    )
    max_queue: PositiveInt = Field(1024, description="Sequences that may wait for a place.")
    threads: PositiveInt | None = Field(
        None, description="Compute threads. Default: the physical cores, within any CPU quota."
    )
    runner: Annotated[Literal["auto", "fused", "generic"], BeforeValidator(_lower)] = Field(
        "auto", description="fused, generic, or auto: fused where it matches the model."
    )
    kernels: Annotated[str, BeforeValidator(_lower)] = Field(
        "auto", description="CPU kernels: auto, an instruction set, torch or bitsandbytes."
    )
    startup_checks: bool = Field(True, description="Compare each fast path with the model's own.")
    chat_template: Path | None = Field(None, description="Jinja file that replaces the model's.")
    allow_control_tokens: bool = Field(
        False, description="Read control tokens typed in chat messages as control tokens."
    )
