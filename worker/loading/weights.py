"""A checkpoint's tensors, mapped from disk, under the names that the model gives them."""

import re
from collections import Counter, defaultdict
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers.modeling_utils import load_state_dict
from transformers.pytorch_utils import Conv1D

from worker.errors import LoadError, is_out_of_memory, summary
from worker.quantization.formats import Parts, Scheme, take_matrix
from worker.quantization.saved import Saved, SavedTensor, unreadable

Weights = dict[str, Tensor]

FLOATS = {torch.float32: "float32", torch.float16: "float16", torch.bfloat16: "bfloat16"}
# What torch.compile, FSDP and activation checkpointing put into names, at any depth.
_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_(fsdp|checkpoint|offload)_wrapped_module)\.")
_OF_A_QUANTISER = re.compile(r"qweight|qzeros|scales|SCB|weight[._](scale|packed|absmax).*")


def read_weights(files: list[Path]) -> Weights:
    weights: Weights = {}
    for file in files:
        try:
            found = load_state_dict(str(file))
        except Exception as error:
            if is_out_of_memory(error):
                raise
            unsafe = "weights_only" in str(error).lower() and "global" in str(error).lower()
            raise LoadError(
                f"{file} holds Python objects, which are not safe to load: save only the tensors."
                if unsafe
                else f"{file} is damaged or incomplete, at {file.stat().st_size:,} bytes: "
                f"fetch it again ({summary(error)})."
            ) from error
        # A trainer's file holds the weights beside its step count and such.
        inner = (found.get(key) for key in ("state_dict", "model_state_dict", "module", "model"))
        found = next((one for one in inner if isinstance(one, dict)), found)
        weights |= {_WRAPPERS.sub("", k): v for k, v in found.items() if isinstance(v, Tensor)}
    return weights


def stored_type(weights: Weights) -> str | None:
    """The float type of most of the bytes. Quantised matrices have none."""
    sizes: Counter[str] = Counter()
    for tensor in weights.values():
        if tensor.dtype in FLOATS and not isinstance(tensor, SavedTensor):
            sizes[FLOATS[tensor.dtype]] += tensor.nbytes
    return max(sizes, key=sizes.__getitem__, default=None)


def for_model(weights: Weights, skeleton: nn.Module, scheme: Scheme | None) -> Weights:
    if unmerged := next((name for name in weights if ".lora_A." in name), None):
        raise LoadError(
            f"The checkpoint holds an unmerged adapter ({unmerged}), but not its settings. Save "
            "the adapter with PEFT's save_pretrained, or the model after merge_and_unload."
        )
    own = set(skeleton.state_dict())
    weights = _without_prefix(weights, own)
    if scheme:
        weights = _folded(weights, skeleton, scheme)
    known = {name.rpartition(".")[2] for name in own}
    for name in weights:
        if (last := name.rpartition(".")[2]) not in known and _OF_A_QUANTISER.fullmatch(last):
            why = f"{scheme.method} with it" if scheme else "a quantiser that config.json omits"
            raise LoadError(
                f"The checkpoint has {name}, and Tokenwell cannot read {why}. Serve the original "
                "checkpoint with --dtype int4."
            )
    return weights


def _without_prefix(weights: Weights, own: set[str]) -> Weights:
    """A wrapper's, such as DistributedDataParallel's `module.`: found by what it hides."""
    hidden: Counter[str] = Counter()
    for name in weights:
        starts = [0, *(dot.end() for dot in re.finditer(r"\.", name))]
        hidden.update([name[:at] for at in starts if name[at:] in own][:1])
    prefix = max(hidden, key=hidden.__getitem__, default="")
    # transformers has its own ways with a checkpoint that has several parts, such as towers.
    covers = sum(name.startswith(prefix) for name in weights) >= 0.9 * len(weights)
    if not covers or hidden[""] or hidden[prefix] < 3:
        return weights
    return {name.removeprefix(prefix): tensor for name, tensor in weights.items()}


def _folded(weights: Weights, skeleton: nn.Module, scheme: Scheme) -> Weights:
    """With one `weight` for the tensors of each quantised matrix."""
    modules: dict[str, Parts] = defaultdict(dict)
    for name, tensor in weights.items():
        at = name.find(".weight.") if ".weight." in name else name.rfind(".")
        modules[name[: at + 1]][name[at + 1 :]] = tensor
    # By the end of a name, since a checkpoint may lack the base model's prefix.
    kinds: dict[tuple[str, ...], list[nn.Module]] = defaultdict(list)
    for name, module in skeleton.named_modules():
        kinds[tuple(name.split(".")[-2:])].append(module)
    for path, parts in modules.items():
        try:
            found = take_matrix(scheme, parts)
        except (ValueError, KeyError, IndexError) as error:
            raise unreadable(f"{path}weight", error) from error
        if found:
            alike = kinds[tuple(path.split(".")[-3:-1])]
            matrix = Saved(f"{path}weight", *found)
            parts["weight"] = SavedTensor(
                matrix, torch.float32, any(isinstance(m, Conv1D) for m in alike)
            )
            # AutoGPTQ saves zeros where the model has no bias.
            if "bias" in parts and all(getattr(m, "bias", None) is None for m in alike):
                if not parts["bias"].any():
                    del parts["bias"]
                elif alike:
                    raise LoadError(f"The checkpoint has {path}bias, and the model has none.")
    return {path + key: tensor for path, parts in modules.items() for key, tensor in parts.items()}
