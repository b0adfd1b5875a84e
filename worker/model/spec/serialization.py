"""This module turns a decoder spec into JSON values and back, for the disk cache.

The parts form a list, in which each refers to earlier ones by index. So a part that several layers
share, such as a RoPE, is still one object afterwards. Nothing but a spec's own classes is built.
"""

from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import torch
from torch import Tensor

from worker.model import spec
from worker.model.rope import Rotary

_CLASSES: dict[str, Any] = {name: getattr(spec, name) for name in spec.__all__} | {"Rotary": Rotary}


def decoder_to_json(decoder: spec.Decoder) -> list[object]:
    """Return a spec, with all the values of its tensors. Raise TypeError if JSON cannot hold it."""
    parts: list[object] = []
    index_by_id: dict[int, int] = {}

    def encode(value: object) -> object:
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, list):
            return [encode(item) for item in value]
        if isinstance(value, tuple):
            return {"tuple": [encode(item) for item in value]}
        if isinstance(value, Mapping):
            return {"dict": [[encode(key), encode(item)] for key, item in value.items()]}
        if id(value) not in index_by_id:
            part = encode_part(value)
            index_by_id[id(value)] = len(parts)
            parts.append(part)
        return {"part": index_by_id[id(value)]}

    def encode_part(part: object) -> object:
        if isinstance(part, Tensor):
            return ["Tensor", [part.tolist(), str(part.dtype).removeprefix("torch.")]]
        class_name = type(part).__name__
        if not is_dataclass(part) or _CLASSES.get(class_name) is not type(part):
            raise TypeError(f"a spec cannot hold a {class_name}")
        names = [field.name for field in fields(part) if not field.name.startswith("_")]
        return [class_name, {name: encode(getattr(part, name)) for name in names}]

    encode(decoder)
    return parts


def decoder_from_json(encoded_parts: list[Any]) -> spec.Decoder:
    """Return the spec that `decoder_to_json` was given."""
    parts: list[Any] = []

    def decode(value: Any) -> Any:
        match value:
            case {"part": index}:
                return parts[index]
            case {"tuple": items}:
                return tuple(map(decode, items))
            case {"dict": pairs}:
                return dict(map(decode, pairs))
            case list():
                return list(map(decode, value))
        return value

    for class_name, content in encoded_parts:
        if class_name == "Tensor":
            values, dtype = content
            parts.append(torch.tensor(values, dtype=getattr(torch, dtype)))
        else:
            arguments = {name: decode(value) for name, value in content.items()}
            parts.append(_CLASSES[class_name](**arguments))
    decoder: spec.Decoder = parts[-1]
    return decoder
