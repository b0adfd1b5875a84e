"""Reading PEFT's LoRA adapters: what each one changes in which module."""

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
from worker.loading.introspection import CausalModel, find_embedding, find_head, is_linear
from worker.loading.weights import read_weights
from worker.quantization.linear.tensor import PackedTensor

log = logging.getLogger(__name__)

# Settings that change what an adapter computes. PEFT itself ignores those that it does not know.
_UNIMPLEMENTED = re.compile(
    r"use_(?!rslora|dora).*|(?!eva_|runtime_|megatron_|loftq_|corda_|lora_ga_).*_config"
    r"|alora_invocation_tokens|layer_replication|target_parameters|enable_lora"
)
_PLAIN_STARTS = ("true", "false", "gaussian", "eva", "orthogonal")  # others change the base too
_KEY = re.compile(
    r"(?:module\.)*"  # from DistributedDataParallel or DeepSpeed around the PEFT model
    r"(?:base_model\.model\.)?(?P<path>.+?)(?:\.token_adapter)?(?:\.base_layer|\.modules_to_save)?"
    r"\.(?:(?P<lora>lora_[^.]+(?:\.bias)?)(?:\.weight)?|(?P<own>[^.]+))"
)


@dataclass
class LoRAWeights:
    """`gain * (module(x) + x @ a.T @ b.T) + offset`, where the module has the `saved` tensors."""

    saved: dict[str, Tensor] = field(default_factory=dict)
    a: Tensor | None = None
    b: Tensor | None = None
    gain: Tensor | None = None
    offset: Tensor | None = None


class LoRAAdapter:
    def __init__(self, name: str, checkpoint: Checkpoint) -> None:
        self.name, self.checkpoint = name, checkpoint.as_adapter()
        config = self._config = checkpoint.read_json("adapter_config.json")
        if not config:
            raise checkpoint.lacking("has no adapter_config.json, so it is not a PEFT adapter")
        kind = config.get("peft_type") or "LORA"
        if str(kind).upper() != "LORA":
            raise self._unimplemented(f"is of the type {kind}")
        task = config.get("task_type") or "CAUSAL_LM"
        if str(task).upper() != "CAUSAL_LM":
            raise self._refusal(f"was trained for {task}, not as a causal language model")
        for key, value in config.items():
            if value and _UNIMPLEMENTED.fullmatch(key):
                raise self._unimplemented(f"sets {key}")
        if (start := str(config.get("init_lora_weights", True)).lower()) not in _PLAIN_STARTS:
            raise self._unimplemented(f"sets init_lora_weights to {start}")
        self._trained_as: dict[str, str] = {}
        self._files = self.checkpoint.fetch_weights()
        self.nbytes = sum(file.stat().st_size for file in self._files)

    def find_base(self) -> Checkpoint:
        named = self._config.get("base_model_name_or_path")
        try:
            if not named:
                raise LoadError("adapter_config.json names none.")
            base = Checkpoint.find(named, self._config.get("revision"))
            if base.is_adapter:
                raise LoadError(f"{named} is an adapter too.")
        except LoadError as error:
            raise LoadError(
                f"Cannot find the base of the adapter {self.checkpoint.name}. {error} To name "
                f"it, use --model-path BASE --lora NAME={self.checkpoint.name}."
            ) from None
        log.info("%s is an adapter for %s", self.checkpoint.name, named)
        return base

    def changes(self, model: CausalModel) -> dict[str, LoRAWeights]:
        """By the module's name."""
        modules = dict(model.named_modules())
        # A model may have been trained as part of another, with more or fewer prefixes.
        bare = {_bare(model, path): path for path in modules}
        found: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in read_weights(self._files).items():
            if ".original_module." in key:
                continue
            match = _KEY.fullmatch(key.replace(".default", ""))
            path = match and (match["path"] if match["path"] in modules else None)
            if not match or not (path := path or bare.get(_bare(model, match["path"]))):
                raise self._for_another(f"it has {key}, and this model has no such module")
            if not tensor.isfinite().all():
                raise self._refusal(f"has NaN or infinite values in {key}")
            self._trained_as[path] = match["path"]
            found[path][match["lora"] or match["own"]] = tensor.float().clone()
        if not found:
            raise self._refusal("has no weights, as happens when it is saved under ZeRO-3 or FSDP")
        self._follow_ties(model, modules, found)
        return {path: self._change(path, modules[path], parts) for path, parts in found.items()}

    def _follow_ties(
        self, model: CausalModel, modules: dict[str, nn.Module], found: dict[str, dict[str, Tensor]]
    ) -> None:
        """A table or head is loaded into the base's own, and so into both, unless it is a copy."""
        paths = {module: path for path, module in modules.items()}
        head, embedding = find_head(model), find_embedding(model)
        ties = getattr(model, "all_tied_weights_keys", {})
        given, rows = found.get(paths[embedding], {}), "trainable_tokens_delta"
        if head is not None and f"{paths[head]}.weight" in ties:
            copies = tuple(self._config.get("modules_to_save") or ())
            ends = [paths[embedding], paths[head]]
            for source, target in (ends, ends[::-1]):
                shared = not source.endswith(copies) or self._config.get("ensure_weight_tying")
                if shared and "weight" in found.get(source, {}):
                    found[target].setdefault("weight", found[source]["weight"])
            if rows in given:
                found[paths[head]].setdefault(rows, given[rows])
        for path, parts in found.items():
            if rows in parts:
                ids = self._config.get("trainable_token_indices")
                if isinstance(ids, dict):
                    places = (path, paths[embedding])
                    ids = next(ids[key] for p in places for key in ids if p.endswith(key))
                table = _values(parts.get("weight", modules[path].weight))
                parts["weight"] = table.index_put((torch.tensor(ids),), parts.pop(rows))

    def _change(self, path: str, module: nn.Module, parts: dict[str, Tensor]) -> LoRAWeights:
        own = dict(module.named_parameters(recurse=False)) | dict(module.named_buffers("", False))
        change = LoRAWeights({key: parts.pop(key) for key in own.keys() & parts.keys()})
        for key, tensor in change.saved.items():
            if tensor.shape[1:] != own[key].shape[1:] or tensor.dim() != own[key].dim():
                raise self._misfit(f"{path}.{key}", tensor.shape, own[key].shape)
        if not parts:
            return change
        looks_up = isinstance(module, nn.Embedding)
        names = ("lora_embedding_A", "lora_embedding_B") if looks_up else ("lora_A", "lora_B")
        known = {*names, *(() if looks_up else ("lora_B.bias", "lora_magnitude_vector"))}
        if not (looks_up or is_linear(module)) or not {*names} <= parts.keys() <= known:
            raise self._unimplemented(f"has {', '.join(sorted(parts))} on {path}")
        weight = change.saved.get("weight", own["weight"])
        turned = looks_up or isinstance(module, Conv1D)
        a, b, shape = parts[names[0]], parts[names[1]], weight.shape[:: -1 if turned else 1]
        if a.dim() != 2 or b.shape != (shape[0], len(a)) or a.shape[1] != shape[1]:
            raise self._misfit(path, (len(b), a.shape[-1]), shape)
        scale = self._alpha(path) / (
            math.sqrt(len(a)) if self._config.get("use_rslora") else len(a)
        )
        change.a, change.b = a, b * scale
        if "lora_B.bias" in parts:
            change.offset = parts["lora_B.bias"] * scale
        if "lora_magnitude_vector" in parts:  # DoRA
            merged = torch.addmm(_values(weight).T if turned else _values(weight), change.b, a)
            change.gain = parts["lora_magnitude_vector"].flatten() / merged.norm(dim=1)
            if (bias := change.saved.get("bias", own.get("bias"))) is not None:
                change.offset = (1 - change.gain) * _values(bias)
        return change

    def _alpha(self, path: str) -> float:
        patterns, path = self._config.get("alpha_pattern") or {}, self._trained_as[path]
        own = (alpha for key, alpha in patterns.items() if re.match(rf"(.*\.)?({key})$", path))
        return float(next(own, self._config.get("lora_alpha", 8)))

    def _refusal(self, problem: str) -> LoadError:
        return LoadError(f"The adapter {self.checkpoint.name} {problem}.")

    def _unimplemented(self, what: str) -> LoadError:
        return self._refusal(
            f"{what}, which is not implemented: serve what PEFT's merge_and_unload makes of it"
        )

    def _misfit(self, name: str, found: tuple[int, ...], wanted: tuple[int, ...]) -> LoadError:
        return self._for_another(f"its {name} is {list(found)}, not {list(wanted)}")

    def _for_another(self, sign: str) -> LoadError:
        base = self._config.get("base_model_name_or_path") or "another model"
        return self._refusal(f"is for {base}: {sign}")


def _bare(model: nn.Module, path: str) -> str:
    prefixes = ("model", "module", "language_model", getattr(model, "base_model_prefix", ""))
    return ".".join(part for part in path.split(".") if part not in prefixes)


def _values(weight: Tensor | nn.Module) -> Tensor:
    assert isinstance(weight, Tensor)
    return (weight.unpack() if isinstance(weight, PackedTensor) else weight).float().cpu()
