"""A model's own code without its weights, on the CPU.

Each product returns noise that is planted for it, and notes what it was given. So a forward costs
almost nothing even for a large model, no layer's error reaches the next, and what is left to see
is exactly what lies between the matrices: the structure.
"""

import copy
import re
import warnings
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, Literal

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn
from transformers import PreTrainedModel, initialization
from transformers.pytorch_utils import Conv1D

from worker.loading.introspection import (
    CausalModel,
    expert_stacks,
    find_embedding,
    find_head,
    find_layers,
    has_custom_code,
    is_linear,
)
from worker.model.dataflow.taint import Dataflow, Observations, Source
from worker.model.spec import Projection, UnsupportedError
from worker.model.tracing.kinds import (
    MoeBlock,
    find_first_layers,
    find_moe_blocks,
    is_routing_bias,
)
from worker.model.tracing.noise import noise
from worker.model.tracing.trace import Lookup, Normed, Product, Repeat, Routing, Trace
from worker.quantization.linear.tensor import PackedStack, PackedTensor

# A forward that takes a path which has been analysed before needs no analysis, and is much faster.
Analysis = Literal["none", "taint", "operands"]

_LOUDEST_ROUTER = 3.0  # beyond it, scores saturate and ties decide
_MOST_ROWS = 1024  # more means that the code has dropped a long cache, and computes it again


def is_norm(module: nn.Module) -> bool:
    if any(module.children()):
        return False
    own = dict(module.named_parameters())
    scales = "weight" in own and all(parameter.dim() == 1 for parameter in own.values())
    return scales or "norm" in type(module).__name__.lower()


class TracingModel:
    def __init__(self, real: CausalModel, config: Any, dtype: torch.dtype) -> None:
        self.trace = Trace()
        self.dataflow = Dataflow(idealise=dtype == torch.float32)
        self.projections: dict[tuple[str, int | None], Projection] = {}
        self.routers: dict[str, int] = {}  # by name, how many experts each one chooses
        self._dtype = dtype
        self._block_outputs: dict[MoeBlock, object] = {}
        self.model = self._construct(real, config)
        self.layers_name, layers = find_layers(self.model)
        if not layers:
            raise UnsupportedError("it has no list of layers")
        self._copy_buffers(real)
        originals = find_moe_blocks(self.layers_name, layers)
        self.dataflow.experts = max((block.experts for block in originals), default=0)
        self.dataflow.vocabulary = len(find_embedding(self.model).weight)
        # The MoE blocks that have never run, each with the identical one that runs for it.
        self.repeats = {
            block: original
            for block, original in originals.items()
            if block is not original and _is_whole_feed_forward(original, layers[original.layer])
        }
        # For each layer, the first that runs the same operations.
        self.first_layers = list(range(len(layers)))
        if not has_custom_code(real):
            self.first_layers = find_first_layers(layers, self.model.config.get_text_config())
        self._layers = layers
        self._plant_all()
        self._add_hooks(layers)

    def run_own_code(
        self,
        forward: Callable[[], Tensor],
        gain: float,
        routing: Routing,
        analysis: Analysis,
    ) -> tuple[Trace, Observations]:
        """Trace a forward, and decline whatever the taint analysis finds in it."""
        self._block_outputs.clear()
        if analysis == "none" and not self.dataflow.has_idealised:
            return self.record(forward, gain, routing), Observations()
        with self.dataflow.observing(log_operands=analysis == "operands") as seen:
            trace = self.record(forward, gain, routing)
        if seen.violations:
            raise UnsupportedError(seen.violations[0])
        return trace, seen

    def record(self, forward: Callable[[], Tensor], gain: float, routing: Routing) -> Trace:
        """The gain and the routing stay, for whoever then tries a part."""
        trace = self.trace = Trace(gain, routing)
        try:
            trace.logits = forward()
        finally:
            self.trace = Trace(gain, routing)
        return trace

    def keep_one_of_each_kind(self) -> int:
        """Drop the layers after the last new kind, and return how many are left."""
        depth = max(self.first_layers) + 1
        del self._layers[depth:]
        return depth

    def expert_of(self, name: str) -> re.Match[str] | None:
        """Old code has a list of modules within a layer. The match's group is the number."""
        return re.match(rf"{re.escape(self.layers_name)}\.\d+\..*?\.(\d+)\.", name)

    def _construct(self, real: CausalModel, config: Any) -> CausalModel:
        config = copy.deepcopy(config)
        config.dtype = config.get_text_config().dtype = self._dtype
        config._attn_implementation = real.config._attn_implementation
        config._experts_implementation = "eager"
        with (
            torch.random.fork_rng([]),
            warnings.catch_warnings(action="ignore"),  # the real model has given them
            initialization.no_init_weights(),
            init_empty_weights(include_buffers=False),
            self.dataflow.observing(),
        ):
            model: CausalModel = type(real)(config).eval()
        self.dataflow.in_forward = True
        return model

    def _copy_buffers(self, real: nn.Module) -> None:
        """Take the buffers that were loaded, or filled in after construction."""
        theirs, saved = dict(real.named_buffers()), self.model.state_dict().keys()
        for name, buffer in self.model.named_buffers():
            other = theirs.get(name)
            if is_routing_bias(name, buffer):
                buffer.copy_(0.1 * noise(name, len(buffer)))
            elif other is not None and other.shape == buffer.shape and not other.is_meta:
                is_narrowed = other.dtype != buffer.dtype and name not in saved
                if self._dtype != torch.float32:  # code may take its type from a buffer
                    path, _, key = name.rpartition(".")
                    self.model.get_submodule(path)._buffers[key] = other.to("cpu", copy=True)
                elif not is_narrowed:
                    buffer.copy_(other)

    def _plant_all(self) -> None:
        head = find_head(self.model)
        skipped = {module for block in self.repeats for module in block.module.modules()}
        for name, module in self.model.named_modules():
            if module in skipped:
                continue
            self._plant(name, module)
            if is_norm(module):
                module.register_forward_hook(partial(self._note_norm, name))
            elif head is not None and module is head and not is_linear(module):
                # It may do anything with its weight, and the fused runner will call it as it is.
                plain = self.projections[f"{name}.weight", None]
                module.forward = partial(nn.functional.linear, weight=plain.weight, bias=plain.bias)

    def _add_hooks(self, layers: nn.ModuleList) -> None:
        self.model.register_forward_pre_hook(self._mark_ids, with_kwargs=True)
        for module in self.model.modules():
            if isinstance(module, PreTrainedModel):  # this looks at the ids only to log a warning
                vars(module)["warn_if_padding_and_no_attention_mask"] = lambda *_: None
        for layer in layers:
            layer.register_forward_pre_hook(lambda *_: self.trace.stages.append([]))
        layers[-1].register_forward_hook(lambda *_: self.trace.stages.append([]))
        for original in set(self.repeats.values()):
            original.module.register_forward_hook(partial(self._keep_output, original))
        for block in self.repeats:
            block.module.forward = partial(self._repeat, block, block.module.forward)

    def _mark_ids(self, _: nn.Module, args: object, kwargs: dict[str, Any]) -> None:
        self.dataflow.mark(kwargs["input_ids"], Source.TOKEN_IDS)

    def _keep_output(self, block: MoeBlock, _: nn.Module, args: object, output: Any) -> None:
        self._block_outputs[block] = _cloned(output)

    def _repeat(
        self, block: MoeBlock, forward: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        """Answer for a block with the output of the first of its kind."""
        has_one_input = len(args) == 1 and all(value is None for value in kwargs.values())
        if not has_one_input and block in self.repeats:
            del self.repeats[block]
            with self.dataflow.paused():  # it may be told which layer it is in, so it must run
                for name, module in block.module.named_modules(prefix=block.name):
                    self._plant(name, module)
        if (original := self.repeats.get(block)) is None:
            return forward(*args, **kwargs)
        self.trace.add(Repeat(block, original, args[0].flatten(0, -2).clone()))
        return _cloned(self._block_outputs[original])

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
                value = (0.1 * noise(name, *shape) + (key == "weight")).to(self._dtype)
            module._parameters[key] = value  # type: ignore[assignment]

    def _matrix(
        self, name: str, index: int | None, shape: torch.Size, transposed: bool, bias: Tensor | None
    ) -> PackedTensor:
        outputs, inputs = shape[::-1] if transposed else shape
        listed = self.expert_of(name)
        planted = _Planted(
            self, (name, index), (outputs, inputs), int(listed[1]) if listed else index
        )
        weight = PackedTensor(planted, self._dtype, False)
        self.projections[name, index] = Projection(name, index, inputs, outputs, weight, bias)
        return PackedTensor(planted, self._dtype, transposed)

    def _note_norm(self, name: str, module: nn.Module, args: tuple[Tensor], y: Tensor) -> Tensor:
        with self.dataflow.paused():
            if self.trace.gain > 1:
                y = y * self.trace.gain
            if self.trace.is_complete:
                self.trace.add(Normed(name, module, args[0].clone(), y.clone()))
        self.dataflow.mark(y, Source.ACTIVATIONS)
        return y


def _is_whole_feed_forward(block: MoeBlock, layer: nn.Module) -> bool:
    """True if the layer's only other matrices are its attention's, and its norms lie outside."""
    others = [child for child in layer.children() if child is not block.module]
    with_matrices = [child for child in others if any(p.dim() > 1 for p in child.parameters())]
    return len(with_matrices) == 1 and not any(map(is_norm, block.module.modules()))


def _cloned(output: Any) -> Any:
    """Copy a block's output, since the layer may add to it in place."""
    if isinstance(output, tuple):
        return tuple(map(_cloned, output))
    return output.clone() if isinstance(output, Tensor) else output


class _Planted:
    """Stands for a matrix."""

    nbytes = 0
    device = torch.device("cpu")

    def __init__(
        self,
        twin: TracingModel,
        key: tuple[str, int | None],
        shape: tuple[int, int],
        expert: int | None,
    ) -> None:
        self.shape = shape
        self._twin = twin
        self._key = key
        self._expert = expert

    def multiply(self, x: Tensor) -> Tensor:
        dataflow = self._twin.dataflow
        projection = self._twin.projections[self._key]
        dataflow.consume(x)
        with dataflow.paused():
            rows = x.reshape(-1, self.shape[1]).float()
            y = self._output(rows) if self._expert is None else self._expert_output(rows)
            if len(rows):
                self._note(projection, rows, y)
            y = y.view(*x.shape[:-1], self.shape[0])
        dataflow.mark(y, Source.ACTIVATIONS)
        return y

    def rows(self, ids: Tensor) -> Tensor:
        if torch.equal(ids, torch.arange(self.shape[0])):
            raise UnsupportedError(f"its code does more with {self._key[0]} than multiply by it")
        if len(ids) > _MOST_ROWS:
            raise UnsupportedError("its code computes the whole sequence again at each step")
        if int(ids.max()) >= self.shape[0]:
            raise IndexError(f"{self._key[0]} has only {self.shape[0]} rows")
        y = torch.stack([noise((self._key, i), self.shape[1]) for i in ids.tolist()])
        y *= self._twin.trace.gain
        self._twin.trace.add(Lookup(self._twin.projections[self._key], ids, y.clone()))
        return y

    def assign(self, weight: Tensor) -> None:
        raise UnsupportedError(f"its code changes {self._key[0]}")

    def _note(self, projection: Projection, x: Tensor, y: Tensor) -> None:
        """Copies are kept, since the model's code may go on to change either in place."""
        trace = self._twin.trace
        output = torch.empty(0)
        if trace.is_complete:
            output = y.clone() if projection.bias is None else y + projection.bias
        trace.add(Product(projection, x.clone(), output, self._expert))

    def _output(self, rows: Tensor) -> Tensor:
        trace = self._twin.trace
        y = noise(self._key, len(rows), self.shape[0])
        chosen = self._twin.routers.get(self._key[0])
        if chosen is None:
            return y * trace.gain
        if trace.routing == "fixed":
            return noise(self._key, self.shape[0]).repeat(len(rows), 1)
        if trace.routing == "covering":
            turns = torch.arange(len(rows) * chosen).view(-1, chosen) % self.shape[0]
            return 0.3 * y + torch.full_like(y, -_LOUDEST_ROUTER).scatter(1, turns, _LOUDEST_ROUTER)
        return y * min(trace.gain, _LOUDEST_ROUTER)

    @cached_property
    def _picks(self) -> tuple[Tensor, Tensor]:
        picks = noise(self._key, self.shape[0])
        return (picks * 1e6).long() % self.shape[1], picks.sign()

    def _expert_output(self, rows: Tensor) -> Tensor:
        """An expert gets some of the tokens, in any order, so its output must follow its input."""
        columns, signs = self._picks
        y = rows.index_select(1, columns) * signs
        return y * self._twin.trace.gain / y.square().mean(1, keepdim=True).sqrt().clamp(min=1e-9)
