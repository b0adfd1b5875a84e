"""A model's own code without its weights, in float32 on the CPU.

Each product returns noise that is planted for it, and notes what it was given. So a forward costs
almost nothing even for a large model, no layer's error reaches the next, and what is left to see
is exactly what lies between the matrices: the structure.
"""

import re
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn
from transformers import initialization
from transformers.pytorch_utils import Conv1D

from worker.kernels.tensor import PackedStack, PackedTensor
from worker.loading.anatomy import CausalModel, expert_stacks, find_head, find_layers, is_linear
from worker.runners.fused.decoder import Projection, UnsupportedError
from worker.runners.fused.structure.settings import Settings

_LOUDEST_ROUTER = 3.0  # beyond it, scores saturate and ties decide


@dataclass(frozen=True)
class Product:
    projection: Projection
    x: Tensor  # [tokens, inputs]
    y: Tensor
    expert: int | None


@dataclass(frozen=True)
class Normed:
    name: str
    module: nn.Module
    x: Tensor  # as the module got it
    y: Tensor


@dataclass(frozen=True)
class Lookup:
    table: Projection
    ids: Tensor
    y: Tensor


Event = Product | Normed | Lookup


@dataclass
class Trace:
    """Events before the first layer, in each layer, and after the last."""

    gain: float  # of all the noise and, if above 1, of every norm's output
    stages: list[list[Event]] = field(default_factory=lambda: [[]])
    logits: Tensor = field(default_factory=lambda: torch.empty(0))

    def inputs(self) -> dict[str, Tensor]:
        """What each matrix was given. Experts show in what comes of them."""
        products = [e for stage in self.stages for e in stage if isinstance(e, Product)]
        return {p.projection.name: p.x for p in products if p.expert is None}


def noise(seed: object, *shape: int) -> Tensor:
    return torch.randn(
        shape, generator=torch.Generator().manual_seed(zlib.crc32(repr(seed).encode()))
    )


def is_norm(module: nn.Module) -> bool:
    own = dict(module.named_parameters())
    scales = "weight" in own and all(parameter.dim() == 1 for parameter in own.values())
    return not any(module.children()) and (scales or "norm" in type(module).__name__.lower())


class Twin:
    def __init__(self, real: CausalModel, settings: Settings) -> None:
        self.trace = Trace(1.0)
        self.projections: dict[tuple[str, int | None], Projection] = {}
        self.routers: set[str] = set()
        settings.whole.dtype = settings.config.dtype = torch.float32
        settings.whole._experts_implementation = "eager"
        with initialization.no_init_weights(), init_empty_weights(include_buffers=False):
            self.model: CausalModel = type(real)(settings.whole).eval()
        self.layers_name, layers = find_layers(self.model)
        if not layers:
            raise UnsupportedError("it has no list of layers")
        self._copy_buffers(real)
        head = find_head(self.model)
        for name, module in self.model.named_modules():
            self._plant(name, module)
            if is_norm(module):
                module.register_forward_hook(partial(self._note_norm, name))
            elif (
                head is not None and module is head and not is_linear(head)
            ):  # it may do anything with its weight
                plain = self.projections[f"{name}.weight", None]
                head.forward = partial(nn.functional.linear, weight=plain.weight, bias=plain.bias)
        for layer in layers:
            layer.register_forward_pre_hook(lambda *_: self.trace.stages.append([]))
        layers[-1].register_forward_hook(lambda *_: self.trace.stages.append([]))

    def record(self, forward: Callable[[], Tensor], gain: float) -> Trace:
        """The gain stays, for whoever then tries a part."""
        trace = self.trace = Trace(gain)
        try:
            trace.logits = forward()
        finally:
            self.trace = Trace(gain)
        return trace

    def expert_of(self, name: str) -> re.Match[str] | None:
        """Old code has a list of modules within a layer. The match's group is the number."""
        return re.match(rf"{re.escape(self.layers_name)}\.\d+\..*?\.(\d+)\.", name)

    def _copy_buffers(self, real: nn.Module) -> None:
        """Those that were loaded, or filled in after construction. Narrowed ones would mislead."""
        theirs, saved = dict(real.named_buffers()), self.model.state_dict().keys()
        for name, buffer in self.model.named_buffers():
            other = theirs.get(name)
            if buffer.dim() == 1 and name.endswith("bias") and buffer.is_floating_point():
                buffer.copy_(0.1 * noise(name, len(buffer)))
            elif other is not None and other.shape == buffer.shape and not other.is_meta:
                buffer.copy_(other if other.dtype == buffer.dtype or name in saved else buffer)

    def _plant(self, path: str, module: nn.Module) -> None:
        stacks = expert_stacks(module)
        own = {key: p for key, p in module._parameters.items() if p is not None}
        for key in sorted(own, key=lambda key: own[key].dim()):  # biases first
            name, shape = f"{path}.{key}".lstrip("."), own[key].shape
            bias = module._parameters.get("bias") if key == "weight" else None
            if key in stacks:
                each = [
                    self._matrix(name, i, shape[1:], stacks[key], None) for i in range(shape[0])
                ]
                value: Tensor = PackedStack(each)
            elif len(shape) == 2 and not is_norm(module):
                value = self._matrix(name, None, shape, isinstance(module, Conv1D), bias)
            else:
                value = 0.1 * noise(name, *shape) + (key == "weight")
            module._parameters[key] = value  # type: ignore[assignment]

    def _matrix(
        self, name: str, index: int | None, shape: torch.Size, transposed: bool, bias: Tensor | None
    ) -> PackedTensor:
        outputs, inputs = shape[::-1] if transposed else shape
        listed = self.expert_of(name)
        planted = _Planted(
            self, (name, index), (outputs, inputs), int(listed[1]) if listed else index
        )
        weight = PackedTensor(planted, torch.float32, False)
        self.projections[name, index] = Projection(name, index, inputs, outputs, weight, bias)
        return PackedTensor(planted, torch.float32, transposed)

    def _note_norm(self, name: str, module: nn.Module, args: tuple[Tensor], y: Tensor) -> Tensor:
        y = y * max(1.0, self.trace.gain)
        self.trace.stages[-1].append(Normed(name, module, args[0].clone(), y.clone()))
        return y


class _Planted:
    """Stands for a matrix."""

    nbytes = 0
    device = torch.device("cpu")

    def __init__(
        self, twin: Twin, key: tuple[str, int | None], shape: tuple[int, int], expert: int | None
    ) -> None:
        self.shape = shape
        self._twin, self._key, self._expert = twin, key, expert

    def multiply(self, x: Tensor) -> Tensor:
        trace, projection = self._twin.trace, self._twin.projections[self._key]
        rows, (outputs, inputs), gain = x.reshape(-1, self.shape[1]).float(), self.shape, trace.gain
        if self._expert is None:
            gain = min(gain, _LOUDEST_ROUTER) if projection.name in self._twin.routers else gain
            y = noise(self._key, len(rows), outputs) * gain
        else:  # it gets some of the tokens, in any order, so its output must follow its input
            picks = noise(self._key, outputs)
            y = rows[:, (picks * 1e6).long() % inputs] * picks.sign()
            y = y * gain / y.square().mean(1, keepdim=True).sqrt().clamp(min=1e-9)
        if len(rows):
            whole = y.clone() if projection.bias is None else y + projection.bias
            trace.stages[-1].append(Product(projection, rows.clone(), whole, self._expert))
        return y.view(*x.shape[:-1], outputs)

    def rows(self, ids: Tensor) -> Tensor:
        if torch.equal(ids, torch.arange(self.shape[0])):
            raise UnsupportedError(f"its code does more with {self._key[0]} than multiply by it")
        if int(ids.max()) >= self.shape[0]:
            raise IndexError(f"{self._key[0]} has only {self.shape[0]} rows")
        y = torch.stack([noise((self._key, i), self.shape[1]) for i in ids.tolist()])
        y *= self._twin.trace.gain
        self._twin.trace.stages[-1].append(
            Lookup(self._twin.projections[self._key], ids, y.clone())
        )
        return y

    def assign(self, weight: Tensor) -> None:
        raise UnsupportedError(f"its code changes {self._key[0]}")
