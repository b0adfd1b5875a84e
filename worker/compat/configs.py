"""Configs as code written for transformers 4 knows them."""

import copy
from typing import Any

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


def build_config(cls: Any, values: dict[str, Any], code: CustomCode, shims: Shims) -> Any:
    declares_rope = hasattr(cls, "rope_parameters") or "rope_parameters" in code.source
    if not declares_rope and "rope_scaling" in code.source and shims.apply("rope_scaling"):
        # Hides the base class's property, and with it the conversion.
        cls.rope_scaling = vars(cls).get("rope_scaling")
        cls.convert_rope_params_to_dict = lambda self, **kwargs: kwargs
        values = _with_old_rope(values)
    config = cls.from_dict(copy.deepcopy(values))
    for name, default in _OLD_DEFAULTS.items():
        # Ties were made for any model with a head, whether or not its code mentions them.
        ties = name == "tie_word_embeddings" and "def get_output_embeddings" in code.source
        used = ties or f"config.{name}" in code.source
        if used and not hasattr(config, name) and shims.apply("config defaults"):
            setattr(config, name, values.get(name, default))
    return config


def _with_old_rope(values: dict[str, Any]) -> dict[str, Any]:
    """Undoes the conversion in a config.json that transformers 5 has saved."""
    values = dict(values)
    rope = dict(values.pop("rope_parameters", None) or {})
    if "rope_theta" in rope:
        values.setdefault("rope_theta", rope.pop("rope_theta"))
    rope.pop("partial_rotary_factor", None)
    if (kind := rope.pop("rope_type", "default")) != "default":
        values.setdefault("rope_scaling", {"type": kind, **rope})
    return values
