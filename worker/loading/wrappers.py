"""This module reduces a multimodal model to the part that text reaches.

Such a model is a wrapper around a language model and towers for images or sound. The wrapper's
class is kept, because it knows the checkpoint's names for the weights, the lm_head and the logits'
scale. Its towers are removed before any weight is loaded.
"""

import re
from typing import Any

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

# This matches the config fields that name a placeholder token, such as `image_token_id`.
_PLACEHOLDER_FIELD = re.compile(r"(image|video|audio)_token_(id|index)")
_NO_TOKEN = -1


def without_towers(wrapper_class: Any) -> type:
    """Return a subclass whose instances have no towers, and embed every token as text."""

    class TextOnly(wrapper_class):  # type: ignore[misc]
        def __init__(self, config: PreTrainedConfig) -> None:
            for field in list(filter(_PLACEHOLDER_FIELD.fullmatch, vars(config))):
                setattr(config, field, _NO_TOKEN)
            super().__init__(config)
            self.removed_towers = find_towers(self)
            for name in self.removed_towers:
                set_submodule(self, name, None)
            self._keys_to_ignore_on_load_unexpected = {
                *(getattr(self, "_keys_to_ignore_on_load_unexpected", None) or ()),
                *(rf"^{re.escape(name)}\." for name in self.removed_towers),
            }

    # transformers looks up how to rename a checkpoint's weights by these.
    TextOnly.__name__ = wrapper_class.__name__
    TextOnly.__module__ = wrapper_class.__module__
    return TextOnly


def removed_towers(model: nn.Module) -> list[str]:
    """Return the names of the modules that `without_towers` took out of a model."""
    return list(getattr(model, "removed_towers", []))


def set_submodule(model: nn.Module, name: str, module: nn.Module | None) -> None:
    """Replace a submodule. Unlike torch's own method, this also takes None, which removes it."""
    parent_name, _, child_name = name.rpartition(".")
    setattr(model.get_submodule(parent_name), child_name, module)


def find_towers(model: PreTrainedModel) -> list[str]:
    """Return the names of the modules that have weights, and lie beside the language model."""
    language_model = model.get_decoder()
    text_modules = {language_model, model.get_input_embeddings(), model.get_output_embeddings()}
    towers = []
    for parent_name, parent in model.named_modules():
        if parent is language_model or language_model not in parent.modules():
            continue
        for name, child in parent.named_children():
            is_for_text = not text_modules.isdisjoint(child.modules()) or _embeds_token_ids(child)
            if not is_for_text and any(True for _ in child.parameters()):
                towers.append(f"{parent_name}.{name}".lstrip("."))
    return towers


def _embeds_token_ids(module: nn.Module) -> bool:
    """True for a projector with a table of its own. Gemma 3n's hold a part of the vocabulary."""
    has_table = any(isinstance(child, nn.Embedding) for child in module.children())
    return has_table and not isinstance(module, PreTrainedModel)
