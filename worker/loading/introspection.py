"""These functions find a model's parts and settings without knowing the model's family."""

import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from worker.compat.imports import PACKAGE_PREFIX
from worker.quantization.policy import ParameterRole

_CONTEXT_KEYS = (
    "max_position_embeddings",
    "seq_length",
    "max_sequence_length",
    "max_seq_len",
    "n_positions",
    "model_max_length",
)
# These patterns are tried in turn if the config has none of the keys above. They must not match
# `max_length`, which limits generation and not the context.
_OTHER_CONTEXT_KEYS = (
    re.compile(
        r"""
        # Examples are n_ctx, context_window and model_max_sequence_length.
        ((model_)?max(imum)?_ | n_)? (context|ctx|seq|sequence) _? (len|length|size|window)?
        # Examples are max_pos, num_positions and max_target_positions.
        | (max|n|num)_ (target_)? pos(itions?)? (_embeddings)?
        """,
        re.VERBOSE,
    ),
    # This is the context in nanoGPT and its kin, but means something else beside any other key.
    re.compile(r"block_size"),
)
_ROPE_TYPE_ALIASES = {"su": "longrope", "origin": "default"}


if TYPE_CHECKING:

    class CausalModel(nn.Module):
        """This is the part of `PreTrainedModel` that Tokenwell uses. mypy cannot read the rest."""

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
    """True for an `nn.Linear`, and for GPT-2's `Conv1D`, whose weight is transposed."""
    return isinstance(module, nn.Linear | Conv1D) and module.weight.dim() == 2


def expert_stacks(module: nn.Module) -> dict[str, bool]:
    """Return the names of the module's parameters that hold one matrix for each MoE expert.

    Each name maps to True if its matrices are transposed, with the shape [inputs, outputs].
    """
    if "expert" not in type(module).__name__.lower():
        return {}
    stacks = {}
    for name, parameter in module.named_parameters(recurse=False):
        if parameter.dim() == 3:
            stacks[name] = parameter
    if not stacks:
        return {}
    # If the module does not say, its last stack is taken for the down projection. That ends in
    # the hidden size only if it is transposed.
    last_stack = list(stacks.values())[-1]
    ends_in_hidden_size = last_stack.shape[2] == getattr(module, "hidden_size", None)
    transposed = getattr(module, "is_transposed", len(stacks) > 1 and ends_in_hidden_size)
    return dict.fromkeys(stacks, transposed)


def parameter_role(module: nn.Module, key: str, lm_head: nn.Module | None) -> ParameterRole:
    """Return the role, for the quantization policy, of the parameter that a module calls `key`."""
    if key in expert_stacks(module):
        return ParameterRole.EXPERTS
    if key == "weight" and module is lm_head:
        return ParameterRole.LM_HEAD
    if key == "weight" and is_linear(module):
        return ParameterRole.LINEAR
    if key == "weight" and _is_per_layer_embedding(module, lm_head):
        return ParameterRole.PER_LAYER_EMBEDDING
    return ParameterRole.OTHER


def _is_per_layer_embedding(module: nn.Module, lm_head: nn.Module | None) -> bool:
    """True for a table that is far larger than the lm_head, and so than the token embedding."""
    if not isinstance(module, nn.Embedding) or not isinstance(lm_head, nn.Linear):
        return False
    return module.weight.numel() > 2 * lm_head.weight.numel()


def tied_weights(model: nn.Module) -> dict[str, str]:
    """Map the name of each tied parameter to the name of the parameter that it shares."""
    return getattr(model, "all_tied_weights_keys", {})


def find_embedding(model: CausalModel) -> nn.Embedding:
    """Return the token embedding. If the model does not say which it is, it is the largest one."""
    try:
        embedding = model.get_input_embeddings()
    except (NotImplementedError, AttributeError):
        embedding = None
    if embedding is not None and getattr(embedding, "weight", None) is not None:
        return embedding
    tables = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    return max(tables, key=lambda table: table.num_embeddings)


def find_lm_head(model: CausalModel) -> nn.Module | None:
    """Return the LM head, or None if the model's code multiplies by the embedding itself."""
    lm_head = model.get_output_embeddings()
    embedding = find_embedding(model)
    if lm_head is not None and lm_head is not embedding:
        return lm_head
    # Otherwise it is the last linear layer, outside the decoder layers, that spans the vocabulary.
    vocab_size = embedding.weight.shape[0]
    _, layers = find_layers(model)
    inside_layers = set(layers.modules())
    for module in reversed(list(model.modules())):
        is_wide_enough = isinstance(module, nn.Linear) and module.out_features >= vocab_size
        if is_wide_enough and module not in inside_layers:
            return module
    return None


def find_layers(model: nn.Module) -> tuple[str, nn.ModuleList]:
    """Return the name and the list of the decoder layers, which is the largest list of modules."""
    lists = {}
    for name, module in model.named_modules():
        if isinstance(module, nn.ModuleList):
            lists[name] = module
    if not lists:
        return "", nn.ModuleList()
    largest = max(lists, key=lambda name: _count_parameters(lists[name]))
    return largest, lists[largest]


def _count_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def has_custom_code(model: nn.Module) -> bool:
    """True if a checkpoint brought any of the model's classes, rather than transformers."""
    return any(is_custom_code(type(module)) for module in model.modules())


def is_custom_code(definition: object) -> bool:
    """True for a class or a function that a checkpoint's own files define."""
    return str(getattr(definition, "__module__", "")).startswith(PACKAGE_PREFIX)


def layer_configs(config: Any) -> list[Any]:
    """Return each layer's config if they differ, as Gemma 4's do, and otherwise just this one."""
    if getattr(config, "is_heterogeneous", False):
        return list(config.per_layer_config)
    return [config]


def config_value(config: Any, *names: str, default: object = None) -> Any:
    """Return the config's value under the first of several names that it has a value for.

    If layers differ in that value, the first layer's is returned.
    """
    per_layer_names = getattr(config, "per_layer_attributes", None) or ()
    for name in names:
        source = config.per_layer_config[0] if name in per_layer_names else config
        value = getattr(source, name, None)
        if value is not None:
            return value
    return default


def rope_settings(given: dict[str, Any]) -> dict[str, Any]:
    """Return a config's RoPE settings in transformers' present spelling, with `rope_type` set."""
    rope = dict(given)
    legacy_type = rope.pop("type", "default")
    rope_type = rope.get("rope_type", legacy_type)
    rope["rope_type"] = _ROPE_TYPE_ALIASES.get(rope_type, rope_type)
    return rope


def declared_context(config: object) -> int | None:
    """Return the context length that a config declares, under any of the names in use."""
    length = _largest_length(config, _CONTEXT_KEYS)
    for pattern in _OTHER_CONTEXT_KEYS:
        if length is None:
            length = _largest_length(config, filter(pattern.fullmatch, list(vars(config))))
    return length


def _largest_length(config: object, keys: Iterable[str]) -> int | None:
    lengths = []
    for key in keys:
        value = config_value(config, key)
        if isinstance(value, int) and value > 1:
            lengths.append(value)
    return max(lengths, default=None)


def original_context(config: Any) -> int | None:
    """Return the length beyond which a sequence's length changes how its positions are encoded.

    LongRoPE and dynamic NTK scaling have such a length. Most models have none.
    """
    given = config_value(config, "rope_scaling", "rope_parameters", "rotary")
    rope = rope_settings(given if isinstance(given, dict) else {})
    if "long_factor" in rope:
        key = "original_max_position_embeddings"
        return int(
            config_value(config, key, default=rope.get(key)) or config.max_position_embeddings
        )
    if getattr(config, "use_dynamic_ntk", False):
        return int(config_value(config, "seq_length", "max_position_embeddings"))
    if getattr(config, "attn_temperature_tuning", False):
        # Llama 4 scales its queries by position, and takes that from the cache's padded width.
        return int(config.floor_scale) - 1
    if rope["rope_type"] == "dynamic":
        return int(config_value(config, "max_position_embeddings", "seq_length"))
    return None
