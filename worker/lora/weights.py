"""This module reads a LoRA adapter that PEFT saved, and matches it to a model's modules."""

import logging
import math
import re
from collections import defaultdict
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from worker.errors import LoadError
from worker.loading.checkpoint import Checkpoint
from worker.loading.introspection import (
    CausalModel,
    find_embedding,
    find_lm_head,
    is_linear,
    tied_weights,
)
from worker.loading.weights import read_weights
from worker.loading.wrappers import removed_towers
from worker.quantization.linear.tensor import PackedTensor

log = logging.getLogger(__name__)

# These settings change what an adapter computes, in ways that are not implemented here. Other
# unknown settings are ignored, as PEFT ignores them.
_UNIMPLEMENTED_SETTING = re.compile(
    r"""
      use_(?!rslora|dora).*                                           # such as use_qalora
    | (?!eva_|runtime_|megatron_|loftq_|corda_|lora_ga_).*_config     # such as arrow_config
    | alora_invocation_tokens | layer_replication | target_parameters | enable_lora
    """,
    re.VERBOSE,
)
# Other values of `init_lora_weights`, such as "pissa", change the base model's weights too.
_SUPPORTED_INITIALIZATIONS = ("true", "false", "gaussian", "eva", "orthogonal")
_DEFAULT_LORA_ALPHA = 8

# An example is "base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight".
_TENSOR_KEY = re.compile(
    r"""
    (?:module\.)*               # DistributedDataParallel or DeepSpeed around the PEFT model
    (?:base_model\.model\.)?    # PEFT's wrappers around the model
    (?P<path>.+?)
    (?:\.token_adapter)? (?:\.base_layer|\.modules_to_save)?    # PEFT's wrappers around a module
    \.(?:
        (?P<lora_name>lora_[^.]+(?:\.bias)?) (?:\.weight)?      # one of LoRA's tensors
      | (?P<base_name>[^.]+)                                    # a whole tensor of the module
    )
    """,
    re.VERBOSE,
)

# These are PEFT's names for the tensors of one module.
_LINEAR_A_AND_B = ("lora_A", "lora_B")
_EMBEDDING_A_AND_B = ("lora_embedding_A", "lora_embedding_B")
_LORA_B_BIAS = "lora_B.bias"
_DORA_MAGNITUDE = "lora_magnitude_vector"
_TRAINED_TOKEN_ROWS = "trainable_tokens_delta"

# An adapter's tensors are grouped by the path of their module, and then by their name in it.
_TensorsByModule = dict[str, dict[str, Tensor]]


@dataclass
class LoRAWeights:
    """These are the weights that one adapter has for one module.

    The adapted output is `(module(x) + x @ A.T @ B.T) * scale + bias`.
    """

    # These whole tensors replace the module's own, as with PEFT's `modules_to_save`.
    saved_tensors: dict[str, Tensor] = field(default_factory=dict)
    # LoRA A is [rank, in_features].
    lora_a: Tensor | None = None
    # LoRA B is [out_features, rank], and is already multiplied by the scaling `alpha / rank`.
    lora_b: Tensor | None = None
    # The scale is DoRA's magnitude, divided by the norm of each row of the merged weight.
    output_scale: Tensor | None = None
    # The bias is LoRA B's, or with DoRA the term that keeps the module's own bias unscaled.
    output_bias: Tensor | None = None


class LoRAAdapter:
    """This class is a PEFT adapter's folder, whose config has been checked to be servable."""

    def __init__(self, name: str, checkpoint: Checkpoint) -> None:
        self.name = name
        self.checkpoint = checkpoint.as_adapter()
        self._config = checkpoint.read_json("adapter_config.json")
        if not self._config:
            raise checkpoint.missing_file_error(
                "has no adapter_config.json, so it is not a PEFT adapter"
            )
        self._check_config()
        # Each module's path in this model maps to its path in the model that was trained.
        self._trained_paths: dict[str, str] = {}
        self._files = self.checkpoint.fetch_weights()
        self.nbytes = sum(file.stat().st_size for file in self._files)

    def find_base(self) -> Checkpoint:
        """Return the base model that adapter_config.json names."""
        base_name = self._config.get("base_model_name_or_path")
        try:
            if not base_name:
                raise LoadError("adapter_config.json names none.")
            base = Checkpoint.find(base_name, self._config.get("revision"))
            if base.is_adapter:
                raise LoadError(f"{base_name} is an adapter too.")
        except LoadError as error:
            raise LoadError(
                f"Cannot find the base of the adapter {self.checkpoint.name}. {error} To name "
                f"it, use --model-path BASE --lora NAME={self.checkpoint.name}."
            ) from None
        log.info("%s is an adapter for %s", self.checkpoint.name, base_name)
        return base

    def load_weights(self, model: CausalModel) -> dict[str, LoRAWeights]:
        """Read the adapter's weights, and return them by the path of their module in `model`."""
        modules = dict(model.named_modules())
        tensors_by_module = self._read_tensors(model, modules)

        paths = {module: path for path, module in modules.items()}
        embedding_path = paths[find_embedding(model)]
        lm_head = find_lm_head(model)
        if lm_head is not None and f"{paths[lm_head]}.weight" in tied_weights(model):
            self._share_tied_tensors(tensors_by_module, embedding_path, paths[lm_head])
        for path, tensors in tensors_by_module.items():
            if _TRAINED_TOKEN_ROWS in tensors:
                token_ids = self._trained_token_ids(path, embedding_path)
                _merge_trained_tokens(modules[path], tensors, token_ids)

        weights_by_path = {}
        for path, tensors in tensors_by_module.items():
            weights_by_path[path] = self._build_weights(path, modules[path], tensors)
        return weights_by_path

    def _check_config(self) -> None:
        peft_type = self._config.get("peft_type") or "LORA"
        if str(peft_type).upper() != "LORA":
            raise self._unimplemented_error(f"is of the type {peft_type}")
        task_type = self._config.get("task_type") or "CAUSAL_LM"
        if str(task_type).upper() != "CAUSAL_LM":
            raise self._error(f"was trained for {task_type}, not as a causal language model")
        for key, value in self._config.items():
            if value and _UNIMPLEMENTED_SETTING.fullmatch(key):
                raise self._unimplemented_error(f"sets {key}")
        initialization = str(self._config.get("init_lora_weights", True)).lower()
        if initialization not in _SUPPORTED_INITIALIZATIONS:
            raise self._unimplemented_error(f"sets init_lora_weights to {initialization}")

    def _read_tensors(self, model: CausalModel, modules: dict[str, nn.Module]) -> _TensorsByModule:
        """Return the tensors of the adapter's files in float32, grouped by module."""
        # The model may have been trained as a part of another, with more or fewer prefixes.
        paths_by_stem = {_strip_wrappers(model, path): path for path in modules}

        def find_path(trained_path: str) -> str | None:
            if trained_path in modules:
                return trained_path
            return paths_by_stem.get(_strip_wrappers(model, trained_path))

        towers = tuple(f"{_strip_wrappers(model, name)}." for name in removed_towers(model))
        tensors_by_module: _TensorsByModule = defaultdict(dict)
        for key, tensor in read_weights(self._files).items():
            if ".original_module." in key:  # This is PEFT's untrained copy of a saved module.
                continue
            match = _TENSOR_KEY.fullmatch(key.replace(".default", ""))
            if match and f"{_strip_wrappers(model, match['path'])}.".startswith(towers):
                continue  # Text never reaches this part of the adapter.
            path = find_path(match["path"]) if match else None
            if not match or not path:
                raise self._wrong_model_error(f"it has {key}, and this model has no such module")
            if not tensor.isfinite().all():
                raise self._error(f"has NaN or infinite values in {key}")
            self._trained_paths[path] = match["path"]
            tensor_name = match["lora_name"] or match["base_name"]
            tensors_by_module[path][tensor_name] = tensor.float().clone()
        if not tensors_by_module:
            raise self._error("has no weights, as happens when it is saved under ZeRO-3 or FSDP")
        return tensors_by_module

    def _share_tied_tensors(
        self, tensors_by_module: _TensorsByModule, embedding_path: str, lm_head_path: str
    ) -> None:
        """Give a tied embedding and lm_head each other's saved tensors, as PEFT's loading does.

        PEFT loads a saved weight into the base model's tensor, and so into both modules. But a
        module in `modules_to_save` is a copy, which is untied unless `ensure_weight_tying` is set.
        """
        trained_rows = tensors_by_module.get(embedding_path, {}).get(_TRAINED_TOKEN_ROWS)
        modules_to_save = tuple(self._config.get("modules_to_save") or ())
        for source, target in ((embedding_path, lm_head_path), (lm_head_path, embedding_path)):
            is_copy = source.endswith(modules_to_save)
            stays_tied = not is_copy or self._config.get("ensure_weight_tying")
            weight = tensors_by_module.get(source, {}).get("weight")
            if stays_tied and weight is not None:
                tensors_by_module.setdefault(target, {}).setdefault("weight", weight)
        if trained_rows is not None:
            lm_head_tensors = tensors_by_module.setdefault(lm_head_path, {})
            lm_head_tensors.setdefault(_TRAINED_TOKEN_ROWS, trained_rows)

    def _trained_token_ids(self, path: str, embedding_path: str) -> object:
        """Return a module's `trainable_token_indices`. A tied lm_head has the embedding's."""
        indices = self._config.get("trainable_token_indices")
        if not isinstance(indices, dict):
            return indices
        suffixes = [suffix for suffix in indices if path.endswith(suffix)]
        suffixes += [suffix for suffix in indices if embedding_path.endswith(suffix)]
        return indices[next(iter(suffixes))]

    def _build_weights(
        self, path: str, module: nn.Module, tensors: dict[str, Tensor]
    ) -> LoRAWeights:
        """Check one module's tensors against the module, and return them ready to apply."""
        base_tensors: dict[str, Tensor] = dict(module.named_parameters(recurse=False))
        base_tensors.update(module.named_buffers(recurse=False))

        weights = LoRAWeights()
        lora_tensors = {}
        for name, tensor in tensors.items():
            if name not in base_tensors:
                lora_tensors[name] = tensor
                continue
            # The first axis is not checked here, because an adapter may add tokens.
            base_shape = base_tensors[name].shape
            if tensor.shape[1:] != base_shape[1:] or tensor.dim() != len(base_shape):
                raise self._wrong_shape_error(f"{path}.{name}", tensor.shape, base_shape)
            weights.saved_tensors[name] = tensor
        if lora_tensors:
            module_tensors = base_tensors | weights.saved_tensors
            self._add_low_rank_weights(weights, path, module, lora_tensors, module_tensors)
        return weights

    def _add_low_rank_weights(
        self,
        weights: LoRAWeights,
        path: str,
        module: nn.Module,
        lora_tensors: dict[str, Tensor],
        module_tensors: dict[str, Tensor],
    ) -> None:
        """Set LoRA A and B in `weights`, and the scale and bias if the adapter has any."""
        lora_a, lora_b = self._find_a_and_b(path, module, lora_tensors)
        weight = module_tensors["weight"]
        # These modules hold their weight as [in_features, out_features].
        is_transposed = isinstance(module, nn.Embedding | Conv1D)
        shape = weight.shape[::-1] if is_transposed else weight.shape
        out_features, in_features = shape
        rank = len(lora_a)
        if lora_a.shape != (rank, in_features) or lora_b.shape != (out_features, rank):
            raise self._wrong_shape_error(path, (len(lora_b), lora_a.shape[-1]), shape)

        scaling = self._scaling(path, rank)
        weights.lora_a = lora_a
        weights.lora_b = lora_b * scaling
        if _LORA_B_BIAS in lora_tensors:
            weights.output_bias = lora_tensors[_LORA_B_BIAS] * scaling
        if _DORA_MAGNITUDE in lora_tensors:
            base_weight = _to_float32_on_cpu(weight)
            if is_transposed:
                base_weight = base_weight.T
            merged_weight = torch.addmm(base_weight, weights.lora_b, lora_a)
            weights.output_scale = lora_tensors[_DORA_MAGNITUDE].flatten() / merged_weight.norm(
                dim=1
            )
            if "bias" in module_tensors:
                # DoRA does not scale the module's bias, so this undoes the scale's effect on it.
                weights.output_bias = (1 - weights.output_scale) * _to_float32_on_cpu(
                    module_tensors["bias"]
                )

    def _find_a_and_b(
        self, path: str, module: nn.Module, lora_tensors: dict[str, Tensor]
    ) -> tuple[Tensor, Tensor]:
        """Return LoRA A and B, and refuse any module or tensor that is not implemented."""
        is_embedding = isinstance(module, nn.Embedding)
        if is_embedding:
            a_name, b_name = _EMBEDDING_A_AND_B
            optional_names = set()
        else:
            a_name, b_name = _LINEAR_A_AND_B
            optional_names = {_LORA_B_BIAS, _DORA_MAGNITUDE}
        has_expected_names = lora_tensors.keys() - optional_names == {a_name, b_name}
        if not (is_embedding or is_linear(module)) or not has_expected_names:
            raise self._unimplemented_error(f"has {', '.join(sorted(lora_tensors))} on {path}")
        return lora_tensors[a_name], lora_tensors[b_name]

    def _scaling(self, path: str, rank: int) -> float:
        """Return the factor of a module's update: alpha over the rank, or its root for rsLoRA."""
        alpha = self._config.get("lora_alpha", _DEFAULT_LORA_ALPHA)
        for pattern, pattern_alpha in (self._config.get("alpha_pattern") or {}).items():
            # As in PEFT, a pattern has to match whole names at the end of the path.
            if re.match(rf"(.*\.)?({pattern})$", self._trained_paths[path]):
                alpha = pattern_alpha
                break
        if self._config.get("use_rslora"):
            return float(alpha) / math.sqrt(rank)
        return float(alpha) / rank

    def _error(self, problem: str) -> LoadError:
        return LoadError(f"The adapter {self.checkpoint.name} {problem}.")

    def _unimplemented_error(self, feature: str) -> LoadError:
        return self._error(
            f"{feature}, which is not implemented: serve what PEFT's merge_and_unload makes of it"
        )

    def _wrong_shape_error(
        self, name: str, actual: tuple[int, ...], expected: tuple[int, ...]
    ) -> LoadError:
        return self._wrong_model_error(f"its {name} is {list(actual)}, not {list(expected)}")

    def _wrong_model_error(self, evidence: str) -> LoadError:
        base_name = self._config.get("base_model_name_or_path") or "another model"
        return self._error(f"is for {base_name}: {evidence}")


def _merge_trained_tokens(module: nn.Module, tensors: dict[str, Tensor], token_ids: object) -> None:
    """Replace the trained rows of some tokens, among `tensors`, by a whole weight that has them."""
    weight = _to_float32_on_cpu(tensors.get("weight", module.weight))
    trained_rows = tensors.pop(_TRAINED_TOKEN_ROWS)
    tensors["weight"] = weight.index_put((torch.tensor(token_ids),), trained_rows)


def _strip_wrappers(model: nn.Module, path: str) -> str:
    """Return a module's path without the names that wrapping one model in another adds."""
    wrappers = ("model", "module", "language_model", getattr(model, "base_model_prefix", ""))
    return ".".join(name for name in path.split(".") if name not in wrappers)


def _to_float32_on_cpu(weight: Tensor | nn.Module) -> Tensor:
    assert isinstance(weight, Tensor)
    if isinstance(weight, PackedTensor):
        weight = weight.unpack()
    return weight.float().cpu()
