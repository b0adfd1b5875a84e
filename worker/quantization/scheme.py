"""This module reads from a checkpoint's config files which quantizer wrote it, and how."""

import json
from dataclasses import dataclass
from typing import Any, Protocol

from worker.errors import LoadError, summarize_error
from worker.quantization.config import unsupported_settings, without_unset
from worker.quantization.policy import WeightFormat

_ALTERNATIVE = (
    "Serve the original checkpoint with --dtype int4, or round it once with `tokenwell quantize`"
)
_SUPPORTED = (
    "Tokenwell reads GGUF, FP8, MXFP4, NVFP4, compressed-tensors, bitsandbytes, GPTQ, AWQ and "
    f"ChatGLM's own. {_ALTERNATIVE}"
)
# Older quantizers keep their settings in a file of their own, whose name implies the method.
_METHOD_OF_FILE = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
# Each layout of compressed-tensors is read with these types of weight.
_COMPRESSED_TENSORS_LAYOUTS: dict[object, tuple[str, ...]] = {
    "pack-quantized": ("int2", "int4", "int8"),
    "int-quantized": ("int8",),
    "float-quantized": ("float8",),
    "naive-quantized": ("int8", "float8"),
    "mxfp8-quantized": ("float8",),
    "mxfp4-pack-quantized": ("float4",),
    "nvfp4-pack-quantized": ("float4",),
}
_MODELOPT_BITS = {"FP8": 8, "FP8_PER_CHANNEL_PER_TOKEN": 8, "NVFP4": 4, "W4A16_NVFP4": 4}
_FP8_BLOCK_SHAPE = (128, 128)  # This is transformers' default.
_MAX_QUOTED_CHARACTERS = 60
GPTQ_BITS = (2, 4, 8)
# `tokenwell quantize` gives this method to a checkpoint that goes beyond bitsandbytes' layout: one
# with experts, with matrices in int5, or with a quantized lm_head.
TOKENWELL_METHOD = "tokenwell_nf4"


class ConfigFiles(Protocol):
    """This is the part of a checkpoint that is needed to find its quantization scheme."""

    @property
    def name(self) -> str: ...

    def read_json(self, file: str) -> dict[str, Any]: ...


@dataclass(frozen=True)
class Scheme:
    """A scheme says how the matrices of a checkpoint were quantized before it was saved."""

    method: str  # This names the tool or the format, such as "GPTQ" or "FP8".
    bits: int
    group_size: int = -1  # As in GPTQ's config, -1 means one group for each row.
    zeros_less_one: bool = False  # GPTQ's first format stores each zero point minus one.
    # These are the sizes that the config gives for any groups and blocks, along either axis.
    block_sizes: frozenset[int] = frozenset()

    @property
    def keeps_floats(self) -> bool:
        """True for GGUF, where each tensor's type is a choice. Only routers and such are floats."""
        return self.method == "GGUF"

    @property
    def weight_format(self) -> WeightFormat:
        return WeightFormat.INT4 if self.bits <= 4 else WeightFormat.INT8


def find_scheme(checkpoint: ConfigFiles) -> Scheme | None:
    """Return the scheme that a checkpoint declares, or None if it is not quantized.

    A scheme or a setting that Tokenwell does not implement raises LoadError.
    """
    model_config = checkpoint.read_json("config.json")
    settings = _read_quantization_config(checkpoint, model_config)
    if not settings:
        chatglm_bits = model_config.get("quantization_bit")
        return Scheme("ChatGLM", chatglm_bits) if chatglm_bits else None
    try:
        scheme = _parse_scheme(checkpoint.name, model_config, settings)
        _require_supported_settings(checkpoint.name, scheme, settings)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise LoadError(
            f"quantization_config of {checkpoint.name} is malformed ({summarize_error(error)})."
        ) from error
    return scheme


def _read_quantization_config(
    checkpoint: ConfigFiles, model_config: dict[str, Any]
) -> dict[str, Any]:
    """Return the quantizer's settings, from config.json and from the quantizer's own file.

    The quantizer's loader prefers its own file, so a setting that is only there counts too.
    """
    text_config = model_config.get("text_config") or {}
    declared = model_config.get("quantization_config") or text_config.get("quantization_config")
    declared = declared or model_config.get("compression_config")  # compressed-tensors' old key.
    if declared and not isinstance(declared, dict):
        raise LoadError(
            f"quantization_config in config.json of {checkpoint.name} is not a JSON object."
        )
    settings = without_unset(declared or {})
    if not settings and (modelopt := checkpoint.read_json("hf_quant_config.json")):
        return {"quant_method": "modelopt", **without_unset(modelopt.get("quantization") or {})}
    for file, implied_method in _METHOD_OF_FILE.items():
        file_settings = without_unset(checkpoint.read_json(file))
        if not any("bit" in key for key in file_settings):
            continue
        file_settings = {"quant_method": implied_method, **file_settings}
        if not settings or _method_of(settings) == _method_of(file_settings):
            settings = file_settings | settings
    return settings


def _method_of(settings: dict[str, Any]) -> str:
    return str(settings.get("quant_method") or settings.get("quant_library")).lower()


def _parse_scheme(name: str, model_config: dict[str, Any], settings: dict[str, Any]) -> Scheme:
    if settings.get("load_in_4bit") or _method_of(settings) == TOKENWELL_METHOD:
        return Scheme("bitsandbytes", bits=4)
    if settings.get("load_in_8bit"):
        return Scheme("bitsandbytes", bits=8)
    if _method_of(settings) == "gptq":
        return _parse_gptq(name, settings)
    if _method_of(settings) == "awq":
        return _parse_awq(name, settings)
    if _method_of(settings) in ("fp8", "fbgemm_fp8"):
        block_shape = settings.get("weight_block_size", _FP8_BLOCK_SHAPE)
        return Scheme("FP8", bits=8, block_sizes=frozenset(block_shape))
    if _method_of(settings) == "mxfp4":
        return Scheme("MXFP4", bits=4)
    if _method_of(settings) == "compressed-tensors":
        return _parse_compressed_tensors(name, settings)
    if _method_of(settings) == "modelopt":
        return _parse_modelopt(name, settings)
    # MLX names no method, and repeats its settings under the key `quantization`.
    guess = "MLX" if "quantization" in model_config else "an unnamed tool"
    raise _unsupported_method(name, str(settings.get("quant_method", guess)))


def _parse_gptq(name: str, settings: dict[str, Any]) -> Scheme:
    bits = settings.get("bits", settings.get("w_bit"))
    if settings.get("is_marlin_format"):
        layout = "marlin"
    else:
        layout = (settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()
    if layout not in ("gptq", "gptq_v2") or bits not in GPTQ_BITS:
        raise _unsupported_method(name, f"GPTQ with {bits} bits in the layout {layout}")
    group_size = settings.get("group_size") or -1
    return Scheme("GPTQ", bits, group_size, zeros_less_one=layout == "gptq")


def _parse_awq(name: str, settings: dict[str, Any]) -> Scheme:
    bits = settings.get("bits", settings.get("w_bit"))
    layout = str(settings.get("version") or settings.get("format") or "gemm").lower()
    backend = settings.get("backend", "")
    if layout != "gemm" or bits != 4 or backend == "llm-awq":
        raise _unsupported_method(name, f"AWQ with {bits} bits in the layout {backend} {layout}")
    return Scheme("AWQ", bits)


def _parse_compressed_tensors(name: str, settings: dict[str, Any]) -> Scheme:
    """Check each of the config's groups of modules, which may differ in format."""
    bits = []
    block_sizes = set()
    for group in settings.get("config_groups", {}).values():
        weights = without_unset(group.get("weights") or {})
        if not weights:
            continue
        layout = group.get("format") or settings.get("format")
        number_type = f"{weights.get('type', 'int')}{weights.get('num_bits', 8)}"
        if number_type not in _COMPRESSED_TENSORS_LAYOUTS.get(layout, ()):
            raise _unsupported_method(name, f"compressed-tensors with {number_type} as {layout}")
        bits.append(weights.get("num_bits", 8))
        block_sizes.update([weights.get("group_size", -1), *weights.get("block_structure", ())])
    positive_sizes = frozenset(size for size in block_sizes if size > 0)
    return Scheme("compressed-tensors", min(bits, default=8), block_sizes=positive_sizes)


def _parse_modelopt(name: str, settings: dict[str, Any]) -> Scheme:
    algorithms = {settings.get("quant_algo")}
    if algorithms == {"MIXED_PRECISION"}:
        algorithms = {layer.get("quant_algo") for layer in settings["quantized_layers"].values()}
    for algorithm in algorithms:
        if algorithm not in _MODELOPT_BITS:
            raise _unsupported_method(name, f"ModelOpt as {algorithm}")
    return Scheme("ModelOpt", min(_MODELOPT_BITS[str(algorithm)] for algorithm in algorithms))


def _unsupported_method(name: str, description: str) -> LoadError:
    single_spaced = " ".join(description.split())
    return LoadError(f"{name} was quantized by {single_spaced}. {_SUPPORTED}.")


def _require_supported_settings(name: str, scheme: Scheme, settings: dict[str, Any]) -> None:
    unsupported: list[str] = []
    for key, value in unsupported_settings(settings):
        quoted = f"{key} = {json.dumps(value)[:_MAX_QUOTED_CHARACTERS]}"
        if quoted not in unsupported:
            unsupported.append(quoted)
    if unsupported:
        raise LoadError(
            f"{name} was quantized by {scheme.method} with {', '.join(unsupported)}, "
            "which Tokenwell does not implement. "
            f"Ignoring that could give wrong tokens. {_ALTERNATIVE}."
        )
