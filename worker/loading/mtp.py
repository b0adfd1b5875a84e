"""This module finds a checkpoint's multi-token prediction (MTP) layer, and makes it loadable.

Such a layer is a decoder layer like the model's last, with a norm after it. Its input is
`projection(concatenate(norm(a token's embedding), norm(the hidden state before that token)))`.
The layer and its norm are loaded as a model of one layer, so they take any format that a model can.
"""

import copy
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from worker.errors import LoadError
from worker.loading.checkpoint import Checkpoint
from worker.loading.classes import ModelClasses
from worker.loading.introspection import CausalModel, find_layers
from worker.loading.weights import Weights

# The one-layer model needs an embedding and an lm_head, which the served model's then replace.
_STAND_IN_VOCAB_SIZE = 128
_TOKEN_ID_KEYS = ("pad_token_id", "bos_token_id", "eos_token_id")
_DEEPSEEK_PROJECTION = re.compile(r"(.*layers\.\d+\.)eh_proj\.weight")


@dataclass(frozen=True)
class MtpNames:
    """This class holds the names that a checkpoint gives to an MTP layer's tensors."""

    layer_prefix: str
    projection: str
    embedding_norm: str
    hidden_norm: str
    final_norm: str


_QWEN_NAMES = MtpNames(
    "mtp.layers.0.",
    "mtp.fc.weight",
    "mtp.pre_fc_norm_embedding.weight",
    "mtp.pre_fc_norm_hidden.weight",
    "mtp.norm.weight",
)


@dataclass(frozen=True)
class MtpInputWeights:
    """An MTP layer's input weights turn an embedding and a hidden state into its input."""

    projection: Tensor
    embedding_norm: Tensor
    hidden_norm: Tensor


def find_mtp_names(names: Collection[str]) -> MtpNames | None:
    """Return the names of the first MTP layer, as Qwen saves it or as DeepSeek and GLM do."""
    if _QWEN_NAMES.projection in names:
        return _QWEN_NAMES
    prefixes = [match[1] for name in names if (match := _DEEPSEEK_PROJECTION.fullmatch(name))]
    if not prefixes:
        return None
    prefix = min(prefixes, key=lambda prefix: (len(prefix), prefix))
    modules = ("eh_proj", "enorm", "hnorm", "shared_head.norm")
    return MtpNames(prefix, *(f"{prefix}{module}.weight" for module in modules))


def read_mtp_input_weights(checkpoint: Checkpoint) -> MtpInputWeights | None:
    """Return the tensors before a checkpoint's MTP layer, or None if it has no such layer."""
    if checkpoint.gguf:
        return None
    file_of_tensor: dict[str, Path] = {}
    for file in checkpoint.fetch_weights():
        if file.suffix == ".safetensors":
            with safe_open(file, "pt") as tensors:
                file_of_tensor.update(dict.fromkeys(tensors.keys(), file))
    names = find_mtp_names(file_of_tensor)
    if names is None:
        return None

    def read(name: str) -> Tensor:
        with safe_open(file_of_tensor[name], "pt") as tensors:
            tensor: Tensor = tensors.get_tensor(name)
        if tensor.dtype.itemsize == 1:
            raise LoadError(f"its {name} is quantized")
        return tensor.to(torch.float32, copy=True)

    return MtpInputWeights(*map(read, (names.projection, names.embedding_norm, names.hidden_norm)))


def one_layer_classes(checkpoint: Checkpoint) -> ModelClasses:
    """Return the classes of a model that consists of the checkpoint's MTP layer."""
    classes = ModelClasses(checkpoint, trusted=False)
    values = copy.deepcopy(classes.config.to_dict())
    num_layers = classes.config.num_hidden_layers
    for key, value in values.items():
        if "layer" in key and isinstance(value, list) and len(value) == num_layers:
            values[key] = value[-1:]
    values.update(num_hidden_layers=1, vocab_size=_STAND_IN_VOCAB_SIZE, tie_word_embeddings=False)
    values.update(dict.fromkeys(_TOKEN_ID_KEYS))
    if "first_k_dense_replace" in values:  # An MTP layer has experts, as the last layers do.
        values["first_k_dense_replace"] = 0
    classes.config = type(classes.config).from_dict(values)
    classes.is_mtp_layer = True
    return classes


def as_one_layer_model(weights: Weights, skeleton: CausalModel) -> Weights:
    """Return the tensors of a checkpoint's MTP layer under the one-layer model's names."""
    names = find_mtp_names(weights)
    assert names is not None
    layers_name, layers = find_layers(skeleton)
    own_modules = {name for name, _ in layers[0].named_children()}
    renamed = {}
    for name, tensor in weights.items():
        name_in_layer = name.removeprefix(names.layer_prefix)
        if name_in_layer != name and name_in_layer.partition(".")[0] in own_modules:
            renamed[f"{layers_name}.0.{name_in_layer}"] = tensor

    final_norm = weights[names.final_norm]
    for name, parameter in skeleton.named_parameters():
        if not name.startswith(f"{layers_name}."):
            is_norm = parameter.dim() == 1
            renamed[name] = final_norm if is_norm else final_norm.new_zeros(parameter.shape)
    return renamed
