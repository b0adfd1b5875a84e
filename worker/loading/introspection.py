"""Finding the parts of a model without knowing its family."""

import re
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from worker.compat.imports import PACKAGE_PREFIX

_CONTEXT_KEYS = (
    "max_position_embeddings",
    "seq_length",
    "max_sequence_length",
    "max_seq_len",
    "n_positions",
    "model_max_length",
)
# Tried in turn when the config has none of those. `max_length` is a limit on generation instead.
_OTHER_CONTEXT_KEYS = (
    r"((model_)?max(imum)?_|n_)?(context|ctx|seq|sequence)_?(len|length|size|window)?"
    r"|(max|n|num)_(target_)?pos(itions?)?(_embeddings)?",
    r"block_size",  # the context in nanoGPT's kin, and something else beside any other key
)


if TYPE_CHECKING:

    class CausalModel(nn.Module):
        """What is used of transformers' PreTrainedModel, whose own types mypy does not read."""

        config: Any

        def __init__(self, config: object) -> None: ...
        def get_input_embeddings(self) -> nn.Embedding | None: ...
        def get_output_embeddings(self) -> nn.Module | None: ...
        def set_experts_implementation(self, name: str) -> None: ...
        def prepare_inputs_for_generation(
            self, ids: Tensor, **options: object
        ) -> dict[str, Any]: ...

else:
    CausalModel = nn.Module


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear | Conv1D) and module.weight.dim() == 2


def expert_stacks(module: nn.Module) -> dict[str, bool]:
    """Its parameters with a matrix for each expert, and whether those are [inputs, outputs]."""
    stacks = {name: p for name, p in module.named_parameters(recurse=False) if p.dim() == 3}
    if not stacks or "expert" not in type(module).__name__.lower():
        return {}
    # A module that does not say has them as nn.Linear does, unless its last one ends in the width.
    width = getattr(module, "hidden_size", None)
    guess = len(stacks) > 1 and list(stacks.values())[-1].shape[2] == width
    return dict.fromkeys(stacks, getattr(module, "is_transposed", guess))


def find_embedding(model: CausalModel) -> nn.Embedding:
    try:
        embedding = model.get_input_embeddings()
    except (NotImplementedError, AttributeError):
        embedding = None
    if embedding is not None and getattr(embedding, "weight", None) is not None:
        return embedding
    tables = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    return max(tables, key=lambda table: table.num_embeddings)


def find_head(model: CausalModel) -> nn.Module | None:
    """The module that makes logits, or None if the model multiplies by its embedding itself."""
    head, embedding = model.get_output_embeddings(), find_embedding(model)
    if head is not None and head is not embedding:
        return head
    rows = embedding.weight.shape[0]
    layers = set(find_layers(model)[1].modules())
    outside = [m for m in model.modules() if isinstance(m, nn.Linear) and m not in layers]
    return next((m for m in reversed(outside) if m.out_features >= rows), None)


def find_layers(model: nn.Module) -> tuple[str, nn.ModuleList]:
    """The largest list of modules, and its name."""
    lists = [(name, m) for name, m in model.named_modules() if isinstance(m, nn.ModuleList)]
    return max(
        lists,
        key=lambda item: sum(parameter.numel() for parameter in item[1].parameters()),
        default=("", nn.ModuleList()),
    )


def has_custom_code(model: nn.Module) -> bool:
    """True if a checkpoint brought any of the model's classes, rather than transformers."""
    return any(is_custom_code(type(module)) for module in model.modules())


def is_custom_code(definition: object) -> bool:
    """True for a class or a function that a checkpoint's own files define."""
    return str(getattr(definition, "__module__", "")).startswith(PACKAGE_PREFIX)


def setting(config: Any, *names: str, default: Any = None) -> Any:
    """The first of several spellings that the config has."""
    values = (getattr(config, name, None) for name in names)
    return next((value for value in values if value is not None), default)


def rope_settings(given: dict[str, Any]) -> dict[str, Any]:
    """Rotary settings in one spelling, with `rope_type` always present."""
    rope = dict(given)
    kind = rope.pop("type", "default")
    kind = rope.get("rope_type", kind)
    return {**rope, "rope_type": {"su": "longrope", "origin": "default"}.get(kind, kind)}


def declared_context(config: Any) -> int | None:
    others = ([key for key in vars(config) if re.fullmatch(p, key)] for p in _OTHER_CONTEXT_KEYS)
    for keys in (_CONTEXT_KEYS, *others):
        values = (getattr(config, key, None) for key in keys)
        if lengths := [n for n in values if isinstance(n, int) and n > 1]:
            return max(lengths)
    return None


def original_context(config: Any) -> int | None:
    """The length past which a sequence's length changes how its positions are encoded."""
    given = setting(config, "rope_scaling", "rope_parameters", "rotary")
    rope = rope_settings(given if isinstance(given, dict) else {})
    if "long_factor" in rope:
        key = "original_max_position_embeddings"
        return int(setting(config, key, default=rope.get(key)) or config.max_position_embeddings)
    if getattr(config, "use_dynamic_ntk", False):
        return int(setting(config, "seq_length", "max_position_embeddings"))
    if getattr(config, "attn_temperature_tuning", False):  # it goes by the cache's padded width
        return int(config.floor_scale) - 1
    if rope["rope_type"] == "dynamic":
        return int(setting(config, "max_position_embeddings", "seq_length"))
    return None
