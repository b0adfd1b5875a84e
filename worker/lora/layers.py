"""Adapters beside a model's weights. Each row of a batch gets its own, or none."""

import contextlib
import copy
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from worker.errors import LoadError
from worker.kernels.library import Kernels
from worker.kernels.transfer import upload_ints
from worker.loading.introspection import find_embedding, find_head, is_linear
from worker.loading.model import LoadedModel
from worker.loading.packing import pack_matrix
from worker.loading.plan import QUANTIZED
from worker.lora.weights import LoRAWeights
from worker.quantization.linear.matrix import NativeMatrix
from worker.quantization.linear.tensor import PackedTensor

BASE = 0  # adapters are numbered from 1


@dataclass
class _Chosen:
    present: frozenset[int]
    ids: list[int]
    sent: dict[torch.device, Tensor] = field(default_factory=dict)

    def on(self, device: torch.device) -> Tensor:
        if device not in self.sent:
            known = next(iter(self.sent.values()), None)
            self.sent[device] = upload_ints(self.ids, device) if known is None else known.to(device)
        return self.sent[device]


class LoRAManager:
    """It takes over the `forward` of each module that an adapter changes, as PEFT does."""

    def __init__(
        self, loaded: LoadedModel, each: dict[str, dict[str, LoRAWeights]], with_base: bool
    ) -> None:
        model, self.names = loaded.model, dict(enumerate(each, 1))
        self.served = frozenset([*self.names, *[BASE] * with_base])
        self.chosen = _Chosen(frozenset([BASE]), [])
        ends = find_embedding(model), find_head(model)
        self.vocabularies = dict.fromkeys([BASE, *self.names], len(ends[0].weight))
        self.changed: dict[str, LoRALayer] = {}
        for path, module in model.named_modules():
            own = {i: each[name][path] for i, name in self.names.items() if path in each[name]}
            for index, change in own.items():
                if module is ends[0] and "weight" in change.saved:
                    self.vocabularies[index] = len(change.saved["weight"])
                elif module is not ends[1]:
                    self._require_sizes(index, path, module, change)
                change.saved = {k: _like(loaded, module, k, v) for k, v in change.saved.items()}
                if len(self.served) == 1:  # nothing else needs the base's own norms and biases
                    vectors = [k for k, v in change.saved.items() if v.dim() == 1]
                    for key in vectors * (module not in ends):
                        getattr(module, key).data = change.saved.pop(key)
            if own := {
                i: change for i, change in own.items() if change.saved or change.a is not None
            }:
                kernels = loaded.kernels if module in ends else None  # the C step has the others
                self.changed[path] = LoRALayer(self, path, module, own, kernels)
        self._require_heads(ends[1])
        for path, changed in self.changed.items():
            model.get_submodule(path).forward = changed
        self.alone = {i for c in self.changed.values() if not c.mixes for i in c.changes}

    def one_of_each_kind(self) -> list[int]:
        """Adapters that change the same modules take the same paths."""
        each = self.changed.values()
        return [*{tuple(i in c.changes for c in each): i for i in self.names}.values()]

    def applied(self, ids: list[int]) -> contextlib.AbstractContextManager[None]:
        """For inputs whose rows have these adapters. One stands for all rows."""
        return self._choose(_Chosen(frozenset(ids), ids))

    def applied_on_device(self, ids: Tensor) -> contextlib.AbstractContextManager[None]:
        """The operations do not depend on the rows' adapters, so a graph can replay them."""
        return self._choose(_Chosen(self.served, [], {ids.device: ids}))

    @contextlib.contextmanager
    def _choose(self, chosen: _Chosen) -> Iterator[None]:
        before, self.chosen = self.chosen, chosen
        try:
            yield
        finally:
            self.chosen = before

    def _require_sizes(self, index: int, path: str, module: nn.Module, change: LoRAWeights) -> None:
        for key, tensor in change.saved.items():
            if tensor.shape != (own := getattr(module, key).shape):
                raise LoadError(
                    f"The adapter {self.names[index]} is for another model: its {path}.{key} is "
                    f"{list(tensor.shape)}, not {list(own)}."
                )

    def _require_heads(self, head: nn.Module | None) -> None:
        changed = next((c for c in self.changed.values() if c.module is head), None)
        for index, name in self.names.items():
            weight = (
                changed.changes.get(index, LoRAWeights()).saved.get("weight") if changed else None
            )
            rows = self.vocabularies[BASE] if weight is None else len(weight)
            if self.vocabularies[index] not in (rows, self.vocabularies[BASE]):
                raise LoadError(f"The adapter {name} adds tokens, but has no head for them.")
            if changed and rows > max(self.vocabularies[index], changed.base_length):
                raise LoadError(f"The adapter {name} adds tokens, but has no embedding for them.")


class LoRALayer:
    """One module under all adapters."""

    def __init__(
        self,
        adapters: LoRAManager,
        path: str,
        module: nn.Module,
        changes: dict[int, LoRAWeights],
        kernels: Kernels | None,
    ) -> None:
        """With `kernels`, its products run there: torch rounds a row by how many there are."""
        self.module, self.changes, self._adapters = module, changes, adapters
        self._looks_up = isinstance(module, nn.Embedding)
        own = list(module.parameters(recurse=False))
        rowwise = self._looks_up or is_linear(module) or all(p.dim() == 1 for p in own)
        # An expert gets only some of the rows, and does not say which.
        self.mixes = rowwise and len(re.findall(r"\.\d+(?=\.|$)", path)) < 2
        self._copies = {i: _with(module, c.saved) for i, c in changes.items() if c.saved}
        self._copies[BASE] = _with(module, {})
        self.base_length = len(own[0]) if own else 0
        # Adapters that add tokens make tables and heads differ in length.
        has_rows = self._looks_up or isinstance(module, nn.Linear)
        self._length = max(len(m.weight) for m in self._copies.values()) if has_rows else 0
        pairs = {i: (c.a, c.b) for i, c in changes.items() if c.a is not None and c.b is not None}
        ends = list(accumulate((len(a) for a, _ in pairs.values()), initial=0))
        self._spans = dict(zip(pairs, map(slice, ends, ends[1:]), strict=True))
        if pairs:
            self._stack(pairs, own[0].device)
        self._native_a = self._native_b = None
        if pairs and kernels:
            self._native_a = None if self._looks_up else NativeMatrix(kernels, self._a)
            self._native_b = NativeMatrix(kernels, self._b.T)

    def _stack(self, pairs: dict[int, tuple[Tensor, Tensor]], device: torch.device) -> None:
        """All adapters' matrices side by side, so that a mixed batch takes two products too."""
        inputs, outputs = (self._length, 0) if self._looks_up else (0, self._length)
        scale = float(getattr(self.module, "embed_scale", 1))
        self._a = torch.cat([_padded(a, inputs, 0) for a, _ in pairs.values()]).to(device)
        self._b = torch.cat([_padded(b.T, outputs, 0) * scale for _, b in pairs.values()]).to(
            device
        )
        self._owners = torch.tensor([i for i, (a, _) in pairs.items() for _ in a], device=device)
        self._tables: tuple[Tensor, Tensor] | None = None
        if any(c.gain is not None or c.offset is not None for c in self.changes.values()):
            gains = torch.ones(len(self._adapters.names) + 1, 1, self._b.shape[1])
            offsets = torch.zeros_like(gains)
            for index, change in self.changes.items():
                for table, row in ((gains, change.gain), (offsets, change.offset)):
                    if row is not None:
                        table[index, 0, : len(row)] = row
            self._tables = gains.to(device), offsets.to(device)

    def __call__(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        chosen = self._adapters.chosen

        def forward(index: int) -> Any:
            module = self._copies[index]
            if self._looks_up:  # another row's adapter may have more tokens
                return module.forward(x.clamp(max=len(module.weight) - 1), *args, **kwargs)
            y = module.forward(x, *args, **kwargs)
            return _padded(y, self._length, -torch.inf) if self._length else y

        first, *others = sorted({i if i in self._copies else BASE for i in chosen.present})
        y = forward(first)
        if not others and chosen.present.isdisjoint(self._spans):
            return y
        which = chosen.on(x.device) if len(chosen.present) > 1 else None
        rows = y.reshape(1 if which is None else len(which), -1, y.shape[-1])
        for index in others:
            assert which is not None
            rows = torch.where(which[:, None, None] == index, forward(index).view_as(rows), rows)
        if not chosen.present.isdisjoint(self._spans):
            rows = self._with_deltas(x, rows, min(chosen.present) if which is None else which)
        return rows.to(y.dtype).view(y.shape)

    def _with_deltas(self, x: Tensor, y: Tensor, which: int | Tensor) -> Tensor:
        if self._native_b and isinstance(which, int):
            which = torch.tensor([which])
        span = self._spans[which] if isinstance(which, int) else slice(None)
        a = self._a[span]
        if self._looks_up:
            low = a.T[x]
        else:
            low = self._native_a.multiply(x) if self._native_a else functional.linear(x.float(), a)
        low = low.reshape(*y.shape[:2], len(a))
        if isinstance(which, Tensor):
            low = torch.where(which[:, None, None] == self._owners, low, 0)
        y = y + (self._native_b.multiply(low) if self._native_b else low @ self._b[span])
        return y * self._tables[0][which] + self._tables[1][which] if self._tables else y


def _padded(values: Tensor, width: int, fill: float) -> Tensor:
    missing = width - values.shape[-1]
    return functional.pad(values, (0, missing), value=fill) if missing > 0 else values


def _with(module: nn.Module, saved: dict[str, Tensor]) -> Any:
    other = copy.copy(module)
    other._parameters = {key: saved.get(key, p) for key, p in module._parameters.items()}  # type: ignore[misc]
    other._buffers = {key: saved.get(key, b) for key, b in module._buffers.items()}
    return other


def _like(loaded: LoadedModel, module: nn.Module, key: str, values: Tensor) -> Tensor:
    """A saved tensor, held as the base's is. It was not trained against 4 bits, so gets 8."""
    own, transposed = getattr(module, key), isinstance(module, Conv1D)
    if not isinstance(own, PackedTensor) or not loaded.kernels:
        return values.to(own.device, own.dtype)
    dtype = "int8" if loaded.plan.dtype in QUANTIZED and is_linear(module) else "float"
    matrix = pack_matrix(key, values.to(loaded.plan.floats), transposed, dtype, loaded.kernels)
    return PackedTensor(matrix, own.dtype, transposed)
