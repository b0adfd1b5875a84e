"""Where each quantiser puts a matrix's codes, scales and zero points."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from worker.errors import LoadError
from worker.loading.checkpoint import Checkpoint
from worker.quantization.config import unsupported_settings, without_unset
from worker.quantization.linear.codes import Codes
from worker.quantization.scales import bitsandbytes_functions

Parts = dict[str, Tensor]  # of one module, by the rest of their names
Found = tuple[tuple[int, int], Callable[[], Codes]]  # [outputs, inputs], and how to read it

_AWQ_NIBBLE = (0, 4, 1, 5, 2, 6, 3, 7)  # of its word, for each of eight outputs
_CODES = ("qweight", "weight")
_INSTEAD = (
    "Serve the original checkpoint with --dtype int4, or round it once with `tokenwell quantize`"
)
_ADVICE = f"Tokenwell reads bitsandbytes, GPTQ, AWQ and ChatGLM's own. {_INSTEAD}"


@dataclass(frozen=True)
class Scheme:
    method: str
    bits: int
    group: int = -1
    zeros_less_one: bool = False

    @property
    def dtype(self) -> str:
        return "int4" if self.bits <= 4 else "int8"


def find_scheme(checkpoint: Checkpoint) -> Scheme | None:
    """How a checkpoint says that it is quantised. Raises LoadError for what cannot be read."""
    config = checkpoint.read_json("config.json")
    said = _quantization_config(checkpoint, config)
    if not said:
        bits = config.get("quantization_bit")
        return Scheme("ChatGLM", bits) if bits else None
    scheme = _declared_scheme(checkpoint, config, said)
    unsupported = [f"{key} = {json.dumps(value)[:60]}" for key, value in unsupported_settings(said)]
    if unsupported:
        raise LoadError(
            f"{checkpoint.name} was quantised by {scheme.method} with "
            f"{', '.join(dict.fromkeys(unsupported))}, which Tokenwell does not implement. "
            f"Ignoring that could give wrong tokens. {_INSTEAD}."
        )
    return scheme


def _quantization_config(checkpoint: Checkpoint, config: dict[str, Any]) -> dict[str, Any]:
    """Return the quantiser's settings, from config.json and from the quantiser's own file.

    The quantiser's loader prefers its own file, so a setting that is only there counts too.
    """
    inner = config.get("text_config") or {}
    said = config.get("quantization_config") or inner.get("quantization_config") or {}
    if not isinstance(said, dict):
        raise LoadError(f"quantization_config in config.json of {checkpoint.name} is no object.")
    said = without_unset(said)
    for file, method in (("quantize_config.json", "gptq"), ("quant_config.json", "awq")):
        beside = without_unset(checkpoint.read_json(file))
        if not any("bit" in key for key in beside):
            continue
        beside = {"quant_method": method, **beside}
        if not said or str(said.get("quant_method")).lower() == str(beside["quant_method"]).lower():
            said = beside | said
    return said


def _declared_scheme(
    checkpoint: Checkpoint, config: dict[str, Any], said: dict[str, Any]
) -> Scheme:
    if said.get("load_in_4bit") or said.get("load_in_8bit"):
        return Scheme("bitsandbytes", 4 if said.get("load_in_4bit") else 8)
    method = str(said.get("quant_method", "MLX" if "quantization" in config else "an unnamed tool"))
    bits, group = said.get("bits", said.get("w_bit")), said.get("group_size") or -1
    if method.lower() == "gptq":
        layout = said.get("checkpoint_format") or said.get("format") or "gptq"
        layout = "marlin" if said.get("is_marlin_format") else layout.lower()
        if layout in ("gptq", "gptq_v2") and bits in (2, 4, 8):
            return Scheme("GPTQ", bits, group, zeros_less_one=layout == "gptq")
        method = f"GPTQ with {bits} bits in the layout {layout}"
    elif method.lower() == "awq":
        layout = str(said.get("version") or said.get("format") or "gemm").lower()
        if layout == "gemm" and bits == 4 and said.get("backend") != "llm-awq":
            return Scheme("AWQ", bits)
        method = f"AWQ with {bits} bits in the layout {said.get('backend', '')} {layout}"
    raise LoadError(f"{checkpoint.name} was quantised by {' '.join(method.split())}. {_ADVICE}.")


def take_matrix(scheme: Scheme, parts: Parts) -> Found | None:
    """Remove a quantised matrix's tensors from `parts`. What stays is unquantised, or unknown."""

    def take(*names: str) -> Parts:
        return {name: parts.pop(name) for name in names if name in parts}

    if "qweight" in parts and scheme.method in ("GPTQ", "AWQ"):
        own = take("qweight", "qzeros", "scales", "g_idx")
        if {own["qweight"].dtype, own["qzeros"].dtype} != {torch.int32}:
            raise ValueError("its codes are not packed in int32")
        rows = own["scales"].shape[1]
        if scheme.method == "AWQ":
            if own["qweight"].shape[1] * 8 != rows:  # `dynamic` may give some modules more bits
                raise ValueError("its codes are not of 4 bits")
            return (rows, len(own["qweight"])), _reader(_awq, own)
        bits = own["qzeros"].shape[1] * 32 // rows  # it may differ from module to module
        if bits not in (2, 4, 8):
            raise ValueError(f"it has {bits} bits")
        return (rows, len(own["qweight"]) * 32 // bits), _reader(_gptq, own, bits, scheme)
    if state := next((name for name in parts if name.startswith("weight.quant_state.")), None):
        rows, columns = json.loads(parts[state].numpy().tobytes())["shape"]
        own = take(*(name for name in parts if name.startswith("weight")))
        return (rows, columns), _reader(_bitsandbytes_4bit, own)
    if "SCB" in parts or ("weight_scale" in parts and scheme.method == "ChatGLM"):
        own, bits = take("weight", "SCB", "weight_scale", "weight_format"), scheme.bits
        if own["weight"].dtype != torch.int8 or (own.get("weight_format")):
            raise ValueError("its codes are not rows of int8")
        rows, columns = own["weight"].shape
        return (rows, columns * 8 // bits), _reader(_signed_rows, own, bits)
    return None


def _reader(read: Callable[..., Codes], own: Parts, *arguments: object) -> Callable[[], Codes]:
    """Return a function that reads a matrix, with its small tensors copied out of the mapped file.

    A matrix may keep its scales just as they are given to it. It always copies the codes.
    """

    def read_copy() -> Codes:
        scales = {name: part.clone() for name, part in own.items() if name not in _CODES}
        return read(own | scales, *arguments)

    return read_copy


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.contiguous().flatten().view(torch.uint8)


def _fields(words: Tensor, bits: int) -> Tensor:
    """Each word's, from the lowest bits up."""
    return torch.flatten(words[..., None] >> torch.arange(0, 32, bits) & 2**bits - 1, 1)


def _gptq(own: Parts, bits: int, scheme: Scheme) -> Codes:
    """A word holds consecutive inputs of one output. `g_idx` gives each input's group."""
    (words, rows), each = own["qweight"].shape, 32 // bits
    inputs = torch.arange(words * each)
    groups = own.get("g_idx", inputs // (scheme.group if scheme.group > 0 else len(inputs)))
    order, group = groups.argsort(stable=True), int((groups == 0).sum())
    if not group or not torch.equal(groups[order].long(), inputs // group):
        raise ValueError("its groups differ in size")
    # The first format subtracts one from each field of a word at once, borrowing if need be.
    ones = sum(1 << at for at in range(0, 32, bits)) * scheme.zeros_less_one
    zeros = _fields(own["qzeros"].long() + ones, bits).T
    at = order // each * rows * 32 + order % each * bits
    return Codes(
        *(_bytes(own["qweight"]), bits, torch.arange(rows) * 32, at, group),
        *(own["scales"].T, zeros),
        order=None if torch.equal(order, inputs) else order,
    )


def _awq(own: Parts) -> Codes:
    """A word holds eight outputs of one input, interleaved."""
    columns, (groups, rows) = len(own["qweight"]), own["scales"].shape
    outputs = torch.arange(rows)
    nibbles = outputs // 8 * 8 + torch.tensor(_AWQ_NIBBLE)[outputs % 8]
    return Codes(
        *(_bytes(own["qweight"]), 4, nibbles * 4, torch.arange(columns) * rows * 4),
        *(columns // groups, own["scales"].T, _fields(own["qzeros"], 4).T[nibbles]),
    )


def _in_flat_order(
    data: Tensor, bits: int, rows: int, columns: int
) -> tuple[Tensor, int, Tensor, Tensor]:
    return _bytes(data), bits, torch.arange(rows) * columns * bits, torch.arange(columns) * bits


def _bitsandbytes_4bit(own: Parts) -> Codes:
    """The even element is the high nibble. Blocks follow the flat order, so may cross rows."""
    functional = bitsandbytes_functions()
    stats = {name: tensor for name, tensor in own.items() if name != "weight"}
    state = functional.QuantState.from_dict(stats, torch.device("cpu"))
    (rows, columns), scales = state.shape, state.absmax
    if state.nested:
        scales = functional.dequantize_blockwise(scales, state.state2) + state.offset
    group = math.gcd(columns, state.blocksize)
    scales = scales.float()[:, None].expand(-1, state.blocksize // group).flatten()
    return Codes(
        *_in_flat_order(own["weight"], 4, rows, columns),
        group,
        scales[: rows * columns // group].view(rows, -1),
        levels=state.code.float(),
        flip=4,
        bitsandbytes=state,
    )


def _signed_rows(own: Parts, bits: int) -> Codes:
    """Two's complement with a scale for each row. The even element is the high nibble."""
    rows, columns = len(own["weight"]), own["weight"].shape[1] * 8 // bits
    half, one = 2 ** (bits - 1), 127 if bits == 8 else 8
    scales = own["SCB"].float() if "SCB" in own else own["weight_scale"].float() * one
    return Codes(
        *_in_flat_order(own["weight"], bits, rows, columns),
        columns,
        scales[:, None],
        levels=((torch.arange(2 * half) ^ half) - half) / one,
        flip=4 * (bits == 4),
        bitsandbytes=scales if bits == 8 else None,
    )
