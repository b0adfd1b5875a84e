"""Configs as code written for transformers 4 knows them."""

import copy
import inspect
import re
import sys
from typing import Any

from transformers import PreTrainedConfig

from worker.compat.imports import CustomCode
from worker.compat.shims import Shims

# Every config had these. Generation settings in config.json were attributes too.
_OLD_DEFAULTS: dict[str, object] = {
    "max_length": 20,
    "use_cache": True,
    "tie_word_embeddings": True,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
    "sep_token_id": None,
    "is_decoder": False,
    "add_cross_attention": False,
    "tie_encoder_decoder": False,
    "torchscript": False,
    "use_bfloat16": False,
    "pruned_heads": {},
}
_HAS_HEAD = re.compile(r"def get_output_embeddings|_tied_weights_keys = \[")


def build_config(cls: Any, values: dict[str, Any], code: CustomCode, shims: Shims) -> Any:
    """An instance of the checkpoint's own config class."""
    for own in code.subclasses(PreTrainedConfig):
        method = vars(own).get("__post_init__")
        if code.defines(method) and not _extends_base(method) and shims.apply("__post_init__"):
            own.__post_init__ = _beside_base(method, code)
    if (
        _reads_old_rope(code)
        and not hasattr(cls, "rope_parameters")
        and shims.apply("rope_scaling")
    ):
        # Hides the base class's property, and with it the conversion.
        cls.rope_scaling = vars(cls).get("rope_scaling")
        cls.convert_rope_params_to_dict = lambda self, **kwargs: kwargs
        values = _with_old_rope(values)
    return cls.from_dict(copy.deepcopy(values))


def age_config(config: Any, values: dict[str, Any], code: CustomCode, shims: Shims) -> None:
    """Give any config, built-in ones too, what the checkpoint's model code reads of it."""
    for name, value in {**_OLD_DEFAULTS, **values}.items():  # some keys of the file are dropped
        # Ties were made for any model with a head, whether or not its code mentions them.
        ties = name == "tie_word_embeddings" and bool(_HAS_HEAD.search(code.source))
        used = ties or f"config.{name}" in code.source
        if used and not hasattr(config, name) and shims.apply("config defaults"):
            setattr(config, name, value)
    if not _reads_old_rope(code) or not shims.apply("rope_scaling"):
        return
    # Both spellings from here on: transformers' own helpers, which the code calls, read the new.
    cls = type(config)
    if isinstance(cls.rope_scaling, property) and (
        rope := getattr(config, "rope_parameters", None)
    ):
        config.__class__ = type(cls.__name__, (cls,), {"rope_scaling": None})
        vars(config).update(_with_old_rope({"rope_parameters": rope}))
    elif hasattr(config, "rope_theta"):
        scaling = getattr(config, "rope_scaling", None) or {}
        rope = {"rope_type": scaling.get("type", "default"), "rope_theta": config.rope_theta}
        share = getattr(config, "partial_rotary_factor", None)
        config.rope_parameters = (
            rope | scaling | ({"partial_rotary_factor": share} if share else {})
        )


def _extends_base(post_init: Any) -> bool:
    takes_keywords = inspect.getfullargspec(post_init).varkw is not None
    return takes_keywords and "__post_init__" in post_init.__code__.co_names


def _beside_base(own: Any, code: CustomCode) -> Any:
    """One name for two methods: the code's calls reach its own, and transformers' the base's."""

    def __post_init__(self: Any, *args: Any, **kwargs: Any) -> Any:
        if code.owns(sys._getframe(1).f_globals):
            return own(self, *args, **kwargs)
        base: Any = next(
            c for c in type(self).__mro__ if hasattr(c, "__post_init__") and not code.defines(c)
        )
        base.__post_init__(self, **kwargs)
        # With no constructor of its own, a class expects the call that a dataclass makes.
        return None if code.owns(type(self).__init__.__globals__) else own(self)

    return __post_init__


def _reads_old_rope(code: CustomCode) -> bool:
    reads = re.search(r"\.rope_(scaling|theta)\b", code.source)
    return bool(reads) and not re.search(r"\.rope_parameters\b", code.source)


def _with_old_rope(values: dict[str, Any]) -> dict[str, Any]:
    """Undoes transformers 5's conversion."""
    values = dict(values)
    rope = dict(values.pop("rope_parameters", None) or {})
    for key in rope.keys() & {"rope_theta", "partial_rotary_factor"}:
        values.setdefault(key, rope.pop(key))
    if (kind := rope.pop("rope_type", "default")) != "default":
        values.setdefault("rope_scaling", {"type": kind, **rope})
    return values
