"""This module maps a checkpoint's tensors from disk, and gives them the model's names for them."""

import re
from collections import Counter, defaultdict
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers.modeling_utils import load_state_dict
from transformers.pytorch_utils import Conv1D

from worker.errors import LoadError, is_out_of_memory, summarize_error
from worker.loading.introspection import expert_stacks
from worker.quantization.layouts import take_matrix
from worker.quantization.saved import (
    SavedMatrix,
    SavedStack,
    SavedTensor,
    saved_matrix,
    unreadable_matrix_error,
)
from worker.quantization.scaled_layouts import take_expert_stacks
from worker.quantization.scheme import Scheme
from worker.quantization.stored import ModuleTensors, StoredMatrix

Weights = dict[str, Tensor]

FLOAT_NAMES = {torch.float32: "float32", torch.float16: "float16", torch.bfloat16: "bfloat16"}

# torch.compile, FSDP and activation checkpointing put these components into names, at any depth.
_WRAPPER_COMPONENT = re.compile(
    r"""
    (?<![^.])  # The component starts the name, or follows a dot.
    (_orig_mod | _(fsdp|checkpoint|offload)_wrapped_module)
    \.
    """,
    re.VERBOSE,
)
# This matches the last component of a name that only a quantizer writes, such as "weight_scale".
_QUANTIZER_TENSOR = re.compile(
    r"""
    qweight | qzeros | scales | SCB | pre_quant_scale
    | weight[._](scale|packed|absmax).*
    | .*_proj_(blocks|scales?|scale_inv|weight_scale.*)  # These belong to a stack of experts.
    """,
    re.VERBOSE,
)
# These tensors let an engine round activations or the KV cache, and Tokenwell ignores them.
_ACTIVATION_SCALE = re.compile(
    r"(.*_)?(input|output|activation)_(global_)?(scale|zero_point)|[qkv]_(scale|zero_point)"
)
# A trainer's file holds the weights under one of these keys, beside its step count and such.
_STATE_DICT_KEYS = ("state_dict", "model_state_dict", "module", "model")
# A prefix is taken for a wrapper's if this share of all names has it, and if removing it turns at
# least so many names into the model's own.
_MIN_SHARE_WITH_PREFIX = 0.9
_MIN_NAMES_BEHIND_PREFIX = 3


def read_weights(files: list[Path]) -> Weights:
    """Map the tensors of safetensors or PyTorch files, and drop wrappers from their names."""
    weights: Weights = {}
    for file in files:
        for name, value in _read_state_dict(file).items():
            if isinstance(value, Tensor):
                weights[_WRAPPER_COMPONENT.sub("", name)] = value
    return weights


def _read_state_dict(file: Path) -> dict[str, object]:
    try:
        content: dict[str, object] = dict(load_state_dict(str(file)))
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise _unreadable_file_error(file, error) from error
    for key in _STATE_DICT_KEYS:
        nested = content.get(key)
        if isinstance(nested, dict):
            return nested
    return content


def _unreadable_file_error(file: Path, error: Exception) -> LoadError:
    message = str(error).lower()
    if "weights_only" in message and "global" in message:
        return LoadError(
            f"{file} holds Python objects, which are not safe to load: save only the tensors."
        )
    return LoadError(
        f"{file} is damaged or incomplete, at {file.stat().st_size:,} bytes: "
        f"fetch it again ({summarize_error(error)})."
    )


def stored_float_type(weights: Weights) -> str | None:
    """Return the name of the float type that holds the most bytes, quantized matrices aside."""
    bytes_by_type: Counter[str] = Counter()
    for tensor in weights.values():
        if tensor.dtype in FLOAT_NAMES and not isinstance(tensor, SavedTensor | SavedStack):
            bytes_by_type[FLOAT_NAMES[tensor.dtype]] += tensor.nbytes
    return max(bytes_by_type, key=bytes_by_type.__getitem__, default=None)


def adapt_to_model(weights: Weights, skeleton: nn.Module, scheme: Scheme | None) -> Weights:
    """Return the weights as the model expects them, or raise LoadError if they cannot be served."""
    _require_no_unmerged_adapter(weights)
    model_names = set(skeleton.state_dict())
    weights = _without_wrapper_prefix(weights, model_names)
    if scheme is not None:
        weights = _fold_quantized_matrices(weights, skeleton, scheme)
    _require_no_quantizer_tensors(weights, model_names, scheme)
    return weights


def _require_no_unmerged_adapter(weights: Weights) -> None:
    for name in weights:
        if ".lora_A." in name:
            raise LoadError(
                f"The checkpoint holds an unmerged adapter ({name}), but not its settings. Save "
                "the adapter with PEFT's save_pretrained, or the model after merge_and_unload."
            )


def _require_no_quantizer_tensors(
    weights: Weights, model_names: set[str], scheme: Scheme | None
) -> None:
    """Refuse a quantizer's tensor that no layout has taken, because transformers would drop it."""
    model_keys = {_last_component(name) for name in model_names}
    for name in weights:
        key = _last_component(name)
        lacks_its_scale = scheme is not None and _holds_raw_codes(weights[name])
        if lacks_its_scale or (key not in model_keys and _QUANTIZER_TENSOR.fullmatch(key)):
            what = f"{scheme.method} with it" if scheme else "a quantizer that config.json omits"
            raise LoadError(
                f"The checkpoint has {name}, and Tokenwell cannot read {what}. Serve the original "
                "checkpoint with --dtype int4."
            )


def _holds_raw_codes(tensor: Tensor) -> bool:
    """True for a matrix of FP8 or int8 codes, which transformers would take for its values."""
    is_code_type = tensor.dtype.itemsize == 1 and tensor.dtype not in (torch.bool, torch.uint8)
    return is_code_type and tensor.dim() > 1


def _last_component(name: str) -> str:
    return name.rpartition(".")[2]


def _without_wrapper_prefix(weights: Weights, model_names: set[str]) -> Weights:
    """Remove a prefix that a wrapper gave to the names, as DistributedDataParallel's `module.`."""
    votes: Counter[str] = Counter()
    for name in weights:
        prefix = _prefix_before_model_name(name, model_names)
        if prefix is not None:
            votes[prefix] += 1
    if votes[""] > 0:  # Some names are the model's own as they stand.
        return weights
    winner = max(votes, key=votes.__getitem__, default="")
    if votes[winner] < _MIN_NAMES_BEHIND_PREFIX:
        return weights
    # A checkpoint of several parts, such as a vision tower and a decoder, is left to transformers.
    names_with_prefix = [name for name in weights if name.startswith(winner)]
    if len(names_with_prefix) < _MIN_SHARE_WITH_PREFIX * len(weights):
        return weights
    return {name.removeprefix(winner): tensor for name, tensor in weights.items()}


def _prefix_before_model_name(name: str, model_names: set[str]) -> str | None:
    """Return the shortest run of components whose removal leaves one of the model's names."""
    prefix = ""
    for component in name.split("."):
        if name.removeprefix(prefix) in model_names:
            return prefix
        prefix += f"{component}."
    return None


def _fold_quantized_matrices(weights: Weights, skeleton: nn.Module, scheme: Scheme) -> Weights:
    """Replace the tensors of each quantized matrix with one `weight` that stands for them."""
    # Modules are matched by the last two components, since the base model's prefix may be missing.
    modules_by_suffix: dict[tuple[str, ...], list[nn.Module]] = defaultdict(list)
    for name, module in skeleton.named_modules():
        modules_by_suffix[_name_suffix(name)].append(module)

    folded: Weights = {}
    for prefix, tensors in _group_by_module(weights).items():
        similar_modules = modules_by_suffix[_name_suffix(prefix.removesuffix("."))]
        _fold_module(prefix, tensors, similar_modules, scheme)
        for key, tensor in tensors.items():
            is_activation_scale = _ACTIVATION_SCALE.fullmatch(key) is not None
            if not is_activation_scale or any(hasattr(module, key) for module in similar_modules):
                folded[prefix + key] = tensor
    _stack_numbered_experts(folded, skeleton)
    return folded


def _stack_numbered_experts(weights: Weights, skeleton: nn.Module) -> None:
    """Join STACK.0.weight, STACK.1.weight and so on into STACK. `quantize` writes those."""
    for module_name, module in skeleton.named_modules():
        for key, transposed in expert_stacks(module).items():
            stack_name = f"{module_name}.{key}"
            names = [f"{stack_name}.{index}.weight" for index in range(len(getattr(module, key)))]
            matrices = [saved_matrix(weights[name]) for name in names if name in weights]
            experts = [
                SavedTensor(matrix, torch.float32, transposed) for matrix in matrices if matrix
            ]
            if len(experts) == len(names):
                weights[stack_name] = SavedStack([*experts])
                for name in names:
                    del weights[name]


def _name_suffix(module_name: str) -> tuple[str, ...]:
    return tuple(module_name.split(".")[-2:])


def _group_by_module(weights: Weights) -> dict[str, ModuleTensors]:
    """Group tensors by the prefix that names their module, which includes its final dot."""
    modules: dict[str, ModuleTensors] = defaultdict(dict)
    for name, tensor in weights.items():
        # The keys of bitsandbytes have dots of their own, as in "weight.absmax".
        dot = name.find(".weight.") if ".weight." in name else name.rfind(".")
        modules[name[: dot + 1]][name[dot + 1 :]] = tensor
    return modules


def _fold_module(
    prefix: str, tensors: ModuleTensors, similar_modules: list[nn.Module], scheme: Scheme
) -> None:
    """Change one module's tensors in place, if they are those of a quantized matrix."""
    name = f"{prefix}weight"
    try:
        stored = take_matrix(scheme, tensors)
        stacks = dict(take_expert_stacks(scheme, tensors))
    except (ValueError, KeyError, IndexError) as error:
        raise unreadable_matrix_error(name, error) from error
    for key, experts in stacks.items():
        # MXFP4's blocks always run along the inputs. Other stacks have the parameter's shape.
        transposed = scheme.method == "MXFP4" and any(
            expert_stacks(module).get(key) for module in similar_modules
        )
        tensors[key] = SavedStack([_saved(prefix + key, expert, transposed) for expert in experts])
    if stored is None:
        return
    transposed = any(isinstance(module, Conv1D) for module in similar_modules)
    tensors["weight"] = _saved(name, stored, transposed)

    model_has_bias = any(getattr(module, "bias", None) is not None for module in similar_modules)
    if "bias" in tensors and not model_has_bias and not tensors["bias"].any():
        del tensors["bias"]  # AutoGPTQ saves zeros where the model has no bias.


def _saved(name: str, stored: StoredMatrix, transposed: bool) -> SavedTensor:
    matrix = SavedMatrix(name, stored.shape, stored.read, stored.nbytes, stored.high_bits)
    return SavedTensor(matrix, torch.float32, transposed)
