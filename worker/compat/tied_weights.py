"""This module works out which weights transformers 4 would have tied in a custom model.

transformers 5 ties nothing by itself. It wants a mapping from the name of each tied weight to the
name of its source, where old code has a list of names, or no declaration at all.
"""

from collections.abc import Callable

from torch import nn
from transformers import PreTrainedModel

from worker.compat.shims import Shims


def adapt_tie_declarations(model_class: type[PreTrainedModel], shims: Shims) -> None:
    """Make a class's `_tied_weights_keys` and `tie_weights` acceptable to transformers 5."""
    tied_keys = model_class._tied_weights_keys
    if isinstance(tied_keys, list | tuple | set) and shims.apply("tied weights"):
        # `declare_ties` replaces the list with a mapping, once there is a model to look at.
        model_class._listed_tied_weights = bool(tied_keys)
        model_class._tied_weights_keys = None

    tie_weights = vars(model_class).get("tie_weights")
    if tie_weights and tie_weights.__code__.co_argcount == 1 and shims.apply("tied weights"):
        model_class.tie_weights = _accept_new_arguments(tie_weights)


def declare_ties(model: PreTrainedModel, shims: Shims) -> None:
    """Give a newly built model the mapping of tied weights that transformers 4 implied."""
    declared_ties = model.all_tied_weights_keys
    named_ties = declared_ties or _implied_lm_head_tie(model)
    ties = {}
    for name, source in _shared_parameters(model).items():
        if name not in named_ties.values():  # Otherwise each of the two would be tied to the other.
            ties[name] = source
    ties.update(named_ties)
    if ties != declared_ties and shims.apply("tied weights"):
        model._tied_weights_keys = ties
        model.all_tied_weights_keys = dict(ties)


def _accept_new_arguments(old_method: Callable[[PreTrainedModel], object]) -> Callable[..., None]:
    """Wrap a `tie_weights` that takes no arguments in one that transformers 5 can call."""

    def tie_weights(
        self: PreTrainedModel, missing_keys: set[str] | None = None, **_: object
    ) -> None:
        old_method(self)
        if missing_keys:
            missing_keys -= self.all_tied_weights_keys.keys()

    return tie_weights


def _shared_parameters(model: nn.Module) -> dict[str, str]:
    """Map each parameter that shares its memory with an earlier one to that one, by name.

    transformers 4 loaded weights in place, so whatever the constructor had shared stayed shared.
    """
    first_name_by_memory: dict[object, str] = {}
    shared = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        storage = parameter.untyped_storage()
        memory = (storage, parameter.storage_offset(), parameter.shape, parameter.stride())
        first_name = first_name_by_memory.setdefault(memory, name)
        if first_name != name:
            shared[name] = first_name
    return shared


def _implied_lm_head_tie(model: PreTrainedModel) -> dict[str, str]:
    """Return the tie of the lm_head to the embedding, if transformers 4 would have made it.

    It tied the lm_head of any model that listed tied weights or defined `get_output_embeddings`.
    """
    defines_getter = type(model).get_output_embeddings is not PreTrainedModel.get_output_embeddings
    if not defines_getter and not getattr(model, "_listed_tied_weights", False):
        return {}
    if not getattr(model.config, "tie_word_embeddings", False):
        return {}
    lm_head = model.get_output_embeddings()
    embedding = model.get_input_embeddings()
    if lm_head is None or lm_head is embedding:
        return {}
    module_names = {module: name for name, module in model.named_modules()}
    return {f"{module_names[lm_head]}.weight": f"{module_names[embedding]}.weight"}
