"""csrc/tokenwell.h for ctypes. Fill these by name; a test compares every size and offset."""

from ctypes import POINTER, Structure, c_float, c_int8, c_int32, c_void_p
from typing import Any

MAX_HEAD_DIM = 256
MAX_RANK = 1024


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class _Strict(Structure):
    def __init__(self, **values: object) -> None:
        """ctypes takes a misspelt name for a new attribute, and leaves the field at zero."""
        if unknown := values.keys() - {field[0] for field in self._fields_}:
            raise TypeError(f"{type(self).__name__} has no field {min(unknown)}")
        super().__init__(**values)


class Delta(_Strict):
    _fields_ = (*_fields(c_void_p, "a b"), *_fields(c_int32, "format rank"))


class Matrix(_Strict):
    _fields_ = (
        *_fields(c_void_p, "data bias"),
        *_fields(c_int32, "format rows cols"),
        ("scale", c_float),
        ("codebook", c_int8 * 16),
        *_fields(c_void_p, "order deltas"),
        ("span", c_int32),
    )


class Codes(_Strict):
    _fields_ = (
        *_fields(c_void_p, "data row_at col_at scales zeros"),
        *_fields(c_int32, "bits flip"),
    )


class Context(_Strict):
    _fields_ = (*_fields(c_void_p, "isa launch"), ("threads", c_int32))


class Norm(_Strict):
    _fields_ = (
        *_fields(c_void_p, "weight bias"),
        *_fields(c_int32, "size span centred"),
        ("epsilon", c_float),
    )


class Attention(_Strict):
    _fields_ = (
        ("qkv", Matrix * 3),
        ("out", Matrix),
        *_fields(Norm, "q_norm k_norm"),
        *_fields(c_void_p, "slopes cache"),
        *_fields(c_int32, "count kv_count dim q_stride k_offset v_offset kv_stride"),
        *_fields(c_int32, "rotary_dim rotary_adjacent first_angle window"),
        *_fields(c_float, "scale cap clip"),
    )


class Dense(_Strict):
    _fields_ = (("up", Matrix * 2), ("down", Matrix), *_fields(c_int32, "activation activated"))


class Experts(_Strict):
    _fields_ = (
        *_fields(Matrix, "router shared_gate"),
        *_fields(c_void_p, "each bias"),
        *_fields(c_int32, "chosen sigmoid normalised"),
        ("scale", c_float),
    )


class Branch(_Strict):
    _fields_ = (*_fields(Norm, "before after"), ("scale", c_float))


class Layer(_Strict):
    _fields_ = (
        ("attention", Attention),
        ("dense", Dense),
        ("experts", Experts),
        *_fields(Branch, "around_attention around_feed_forward"),
        ("parallel", c_int32),
    )


class Model(_Strict):
    _fields_ = (
        ("layers", POINTER(Layer)),
        *_fields(Norm, "first_norm final_norm"),
        *_fields(c_int32, "cache_format pages depth width angles"),
    )


class Batch(_Strict):
    _fields_ = (
        *_fields(c_void_p, "hidden angles chunks page_tables"),
        *_fields(c_int32, "rows chunk_count"),
    )
