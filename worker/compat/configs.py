"""This module gives configs the attributes and behavior that they had in transformers 4."""

import copy
import inspect
import re
import sys
from collections.abc import Callable
from typing import Any

from transformers import PreTrainedConfig

from worker.compat.imports import CustomCode
from worker.compat.shims import Shims

# The contents of a config.json can be any JSON values.
ConfigValues = dict[str, Any]

# Every config had these attributes. Generation settings in config.json were attributes too.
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
_DECLARES_LM_HEAD = re.compile(r"def get_output_embeddings|_tied_weights_keys = \[")
_READS_OLD_ROPE_KEYS = re.compile(r"\.rope_(scaling|theta)\b")
_READS_ROPE_PARAMETERS = re.compile(r"\.rope_parameters\b")


def build_custom_config(
    config_class: type[PreTrainedConfig], values: ConfigValues, code: CustomCode, shims: Shims
) -> PreTrainedConfig:
    """Return an instance of the checkpoint's custom config class, built from config.json."""
    for custom_class in code.subclasses(PreTrainedConfig):
        post_init = vars(custom_class).get("__post_init__")
        clashes = code.defines(post_init) and not _calls_base_post_init(post_init)
        if clashes and shims.apply("__post_init__"):
            custom_class.__post_init__ = _dispatch_post_init_by_caller(post_init, code)

    expects_old_rope = _reads_old_rope_keys(code) and not hasattr(config_class, "rope_parameters")
    if expects_old_rope and shims.apply("rope_scaling"):
        # This hides the base class's property, and with it the conversion to `rope_parameters`.
        config_class.rope_scaling = vars(config_class).get("rope_scaling")
        config_class.convert_rope_params_to_dict = lambda self, **kwargs: kwargs
        values = _with_old_rope_keys(values)
    return config_class.from_dict(copy.deepcopy(values))


def restore_old_attributes(
    config: PreTrainedConfig, values: ConfigValues, code: CustomCode, shims: Shims
) -> None:
    """Give a config, custom or built in, the old attributes that the model's custom code reads."""
    _restore_dropped_attributes(config, values, code, shims)
    if _reads_old_rope_keys(code) and shims.apply("rope_scaling"):
        _provide_both_rope_spellings(config)


def _restore_dropped_attributes(
    config: PreTrainedConfig, values: ConfigValues, code: CustomCode, shims: Shims
) -> None:
    # transformers drops some keys of config.json, so those are restored like the defaults.
    for name, value in (_OLD_DEFAULTS | values).items():
        is_needed = f"config.{name}" in code.source
        # transformers 4 tied the weights of any model with an lm_head, even if its code never
        # mentions this attribute.
        if name == "tie_word_embeddings" and _DECLARES_LM_HEAD.search(code.source):
            is_needed = True
        if is_needed and not hasattr(config, name) and shims.apply("config defaults"):
            setattr(config, name, value)


def _provide_both_rope_spellings(config: PreTrainedConfig) -> None:
    """Give a config both `rope_parameters` and the older `rope_scaling` and `rope_theta`.

    The custom code reads the old keys, but the transformers helpers that it calls read the new one.
    """
    config_class = type(config)
    rope_parameters = getattr(config, "rope_parameters", None)
    if isinstance(config_class.rope_scaling, property) and rope_parameters:
        # The property is an alias of `rope_parameters`. A subclass hides it for this config only.
        config.__class__ = type(config_class.__name__, (config_class,), {"rope_scaling": None})
        vars(config).update(_with_old_rope_keys({"rope_parameters": rope_parameters}))
    elif hasattr(config, "rope_theta"):
        config.rope_parameters = _rope_parameters_from_old_keys(config)


def _rope_parameters_from_old_keys(config: PreTrainedConfig) -> ConfigValues:
    scaling = getattr(config, "rope_scaling", None) or {}
    parameters = {"rope_type": scaling.get("type", "default"), "rope_theta": config.rope_theta}
    parameters.update(scaling)
    if partial_rotary_factor := getattr(config, "partial_rotary_factor", None):
        parameters["partial_rotary_factor"] = partial_rotary_factor
    return parameters


def _with_old_rope_keys(values: ConfigValues) -> ConfigValues:
    """Return a copy of the values with transformers 5's conversion to `rope_parameters` undone."""
    values = dict(values)
    rope_parameters = dict(values.pop("rope_parameters", None) or {})
    for key in ("rope_theta", "partial_rotary_factor"):
        if key in rope_parameters:
            values.setdefault(key, rope_parameters.pop(key))
    rope_type = rope_parameters.pop("rope_type", "default")
    if rope_type != "default":
        values.setdefault("rope_scaling", {"type": rope_type, **rope_parameters})
    return values


def _reads_old_rope_keys(code: CustomCode) -> bool:
    if _READS_ROPE_PARAMETERS.search(code.source):
        return False
    return bool(_READS_OLD_ROPE_KEYS.search(code.source))


def _calls_base_post_init(post_init: Callable[..., object]) -> bool:
    """Return True if a `__post_init__` was written for transformers 5, and extends the base's."""
    takes_keywords = inspect.getfullargspec(post_init).varkw is not None
    return takes_keywords and "__post_init__" in post_init.__code__.co_names


def _dispatch_post_init_by_caller(
    custom_post_init: Callable[..., object], code: CustomCode
) -> Callable[..., object]:
    """Return a `__post_init__` that stands for two unrelated methods of that name.

    A call from the custom code reaches the custom method. A call from transformers reaches the
    method of the base class.
    """

    def __post_init__(self: PreTrainedConfig, *args: object, **kwargs: object) -> object:
        caller_globals = sys._getframe(1).f_globals
        if code.owns_globals(caller_globals):
            return custom_post_init(self, *args, **kwargs)

        base_class: type[PreTrainedConfig] = next(
            ancestor
            for ancestor in type(self).__mro__
            if hasattr(ancestor, "__post_init__") and not code.defines(ancestor)
        )
        base_class.__post_init__(self, **kwargs)
        has_custom_constructor = code.owns_globals(type(self).__init__.__globals__)
        if has_custom_constructor:
            return None
        # A class with no constructor of its own expects the call that a dataclass would make.
        return custom_post_init(self)

    return __post_init__
