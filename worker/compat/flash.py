"""This module switches a config that was published with flash-attn turned on to plain attention."""

import importlib.util
import re

import torch
from transformers import PreTrainedConfig

from worker.compat.shims import Shims

# A boolean key such as `use_flash_attn` turns flash-attn on, but `no_flash_attn` does not.
_FLASH_SWITCH_KEY = re.compile(r"(?!.*(disable|no_|without)).*flash")
# A key such as `attn_impl` names an implementation, and these values need a package of kernels.
_IMPLEMENTATION_KEY = re.compile(r"att(n|ention)_(impl|type|backend)")
_KERNEL_IMPLEMENTATION = re.compile(r"flash|triton")


def choose_plain_attention(config: PreTrainedConfig, source: str, shims: Shims) -> None:
    """Turn off a config's switches for flash-attn, unless flash-attn can run on this machine."""
    if torch.cuda.is_available() and importlib.util.find_spec("flash_attn"):
        return
    plain_implementation = _plain_implementation_name(source)
    nested_settings = [value for value in vars(config).values() if isinstance(value, dict)]
    for settings in (vars(config), *nested_settings):
        for key, value in settings.items():
            if _turns_flash_on(str(key), value) and shims.apply("flash switch"):
                settings[key] = False
            elif _selects_kernels(str(key), value) and shims.apply("flash switch"):
                settings[key] = plain_implementation


def _plain_implementation_name(source: str) -> str:
    """Return the name that the source code has for attention in plain torch."""
    for name in ("eager", "torch"):
        if re.search(f"[\"']{name}[\"']", source):
            return name
    return "eager"


def _turns_flash_on(key: str, value: object) -> bool:
    return value is True and bool(_FLASH_SWITCH_KEY.match(key))


def _selects_kernels(key: str, value: object) -> bool:
    if not isinstance(value, str):
        return False
    return bool(_IMPLEMENTATION_KEY.search(key) and _KERNEL_IMPLEMENTATION.match(value))
