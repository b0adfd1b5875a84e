"""Fake weights take the place of a model's parameters, and use almost no memory or time.

A multiplication by a fake matrix records its input and returns seeded noise. Because the noise
does not depend on the input, an error in one layer never reaches the next. Vectors, such as biases
and the weights of norms, are small, so they hold real random values.
"""

import re
from functools import cached_property

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from worker.loading.introspection import expert_stacks
from worker.model.dataflow.findings import Origin
from worker.model.dataflow.taint import TaintTracker
from worker.model.spec import Projection, UnsupportedError
from worker.model.tracing.noise import noise
from worker.model.tracing.synthetic_cache import SampledTensor
from worker.model.tracing.trace import EmbeddingCall, LinearCall, Recorder
from worker.quantization.linear.tensor import PackedStack, PackedTensor

# A matrix is identified by its parameter's name, and by its index if that is a stack of experts.
MatrixKey = tuple[str, int | None]

_VECTOR_NOISE = 0.1  # This is the standard deviation of a fake vector's values.
# Above this gain, a router's scores saturate and ties decide which experts are chosen.
_MAX_ROUTER_GAIN = 3.0
_ROUND_ROBIN_NOISE = 0.3  # This varies the experts' weights without changing which are chosen.
# A lookup of more rows means that the code has dropped a long KV cache and is computing it again.
_MAX_LOOKUP_ROWS = 1024


def is_norm(module: nn.Module) -> bool:
    """Return True for a leaf module that is named like a norm, or whose weights are all vectors."""
    if any(module.children()):
        return False
    parameters = dict(module.named_parameters())
    has_only_vectors = all(parameter.dim() == 1 for parameter in parameters.values())
    if "weight" in parameters and has_only_vectors:
        return True
    return "norm" in type(module).__name__.lower()


def fake_vector(name: str, shape: torch.Size) -> Tensor:
    """Return values near 1 for a weight or a scale, and values near 0 for anything else."""
    is_multiplier = name.endswith(("weight", "scale", "scalar"))
    return _VECTOR_NOISE * noise(name, *shape) + (1 if is_multiplier else 0)


class FakeWeights:
    """This class installs the fake weights of one tracing model, and keeps an index of them."""

    def __init__(
        self, recorder: Recorder, tracker: TaintTracker, dtype: torch.dtype, layers_name: str
    ) -> None:
        self.recorder = recorder
        self.tracker = tracker
        self.projections: dict[MatrixKey, Projection] = {}
        # The MoE reader enters each router's name here, with the number of experts that it chooses.
        self.router_top_k: dict[str, int] = {}
        self._dtype = dtype
        # Old code keeps its experts in a list of modules. In the name
        # `model.layers.3.mlp.experts.17.up_proj.weight`, the group of this pattern matches `17`.
        self._listed_expert = re.compile(rf"{re.escape(layers_name)}\.\d+\..*?\.(\d+)\.")

    def install(self, path: str, module: nn.Module) -> None:
        """Replace the parameters that a module holds directly. `path` is its qualified name."""
        stacks = expert_stacks(module)
        shapes = {}
        for key, parameter in module._parameters.items():
            if parameter is not None:
                shapes[key] = parameter.shape
        # Vectors come first, so that a matrix's projection can refer to its fake bias.
        for key in sorted(shapes, key=lambda key: len(shapes[key])):
            name = f"{path}.{key}".lstrip(".")
            shape = shapes[key]
            fake: Tensor
            if key in stacks:
                biases = module._parameters.get(f"{key}_bias")
                fake = self._make_stack(name, shape, biases, transposed=stacks[key])
            elif (
                len(shape) == 2 and not is_norm(module) and key.removesuffix("_bias") not in stacks
            ):
                bias = module._parameters.get("bias") if key == "weight" else None
                transposed = isinstance(module, Conv1D)
                fake = self._make_matrix((name, None), shape, bias, transposed=transposed)
            else:
                fake = fake_vector(name, shape).to(self._dtype)
            module._parameters[key] = fake  # type: ignore[assignment]

    def counterpart(self, projection: Projection, expert: int) -> Projection | None:
        """Return the projection that has the same role in another expert, if that one exists."""
        name = projection.name
        match = self._listed_expert.match(name)
        if match is None:
            return self.projections.get((name, expert))
        other_name = f"{name[: match.start(1)]}{expert}{name[match.end(1) :]}"
        return self.projections.get((other_name, None))

    def _make_stack(
        self, name: str, shape: torch.Size, biases: Tensor | None, *, transposed: bool
    ) -> PackedStack:
        matrices = []
        for index in range(shape[0]):
            bias = None if biases is None else biases[index]
            matrix = self._make_matrix((name, index), shape[1:], bias, transposed=transposed)
            matrices.append(matrix)
        return PackedStack(matrices)

    def _make_matrix(
        self, key: MatrixKey, shape: torch.Size, bias: Tensor | None, *, transposed: bool
    ) -> PackedTensor:
        """Return a fake parameter of the given shape, and add its projection to the index."""
        name, stack_index = key
        out_features, in_features = shape[::-1] if transposed else shape
        match = self._listed_expert.match(name)
        expert = int(match[1]) if match else stack_index
        matrix = FakeMatrix(self, key, (out_features, in_features), expert)
        weight = PackedTensor(matrix, self._dtype, False)
        self.projections[key] = Projection(
            name, stack_index, in_features, out_features, weight, bias
        )
        return PackedTensor(matrix, self._dtype, transposed)


class FakeMatrix:
    """A fake matrix implements the `Matrix` protocol with noise, and records each use."""

    nbytes = 0
    device = torch.device("cpu")

    def __init__(
        self, weights: FakeWeights, key: MatrixKey, shape: tuple[int, int], expert: int | None
    ) -> None:
        self.shape = shape
        self._out_features, self._in_features = shape
        self._weights = weights
        self._recorder = weights.recorder
        self._key = key
        self._name = key[0]
        self._expert = expert

    def multiply(self, x: Tensor) -> Tensor:
        """Record a linear call, and return its fake output."""
        if isinstance(x, SampledTensor):  # Latent attention multiplies its whole cache.
            return x.map_sample(self.multiply)
        tracker = self._weights.tracker
        tracker.record_matmul_input(x)
        with tracker.paused():
            inputs = x.reshape(-1, self._in_features).float()
            output = self._fake_output(inputs)
            if len(inputs):
                self._record_linear_call(inputs, output)
            output = output.view(*x.shape[:-1], self._out_features)
        tracker.mark(output, Origin.ACTIVATIONS)
        return output

    def rows(self, ids: Tensor) -> Tensor:
        """Record an embedding call, and return a row of noise for each id."""
        num_rows = self._out_features
        # `PackedTensor` asks for all the rows when it meets an operation that it does not know.
        if torch.equal(ids, torch.arange(num_rows)):
            raise UnsupportedError(f"its code does more with {self._name} than multiply by it")
        if len(ids) > _MAX_LOOKUP_ROWS:
            raise UnsupportedError("its code computes the whole sequence again at each step")
        if int(ids.max()) >= num_rows:
            raise IndexError(f"{self._name} has only {num_rows} rows")
        trace = self._recorder.trace
        output = torch.stack([noise((self._key, row), self._in_features) for row in ids.tolist()])
        output *= trace.gain
        trace.add(EmbeddingCall(self._weights.projections[self._key], ids, output.clone()))
        return output

    def assign(self, weight: Tensor) -> None:
        raise UnsupportedError(f"its code changes {self._name}")

    def _record_linear_call(self, inputs: Tensor, output: Tensor) -> None:
        """Record copies, because the model's code may go on to change either tensor in place."""
        trace = self._recorder.trace
        projection = self._weights.projections[self._key]
        if not trace.is_detailed:
            recorded_output = torch.empty(0)
        elif projection.bias is None:
            recorded_output = output.clone()
        else:
            recorded_output = output + projection.bias
        trace.add(LinearCall(projection, inputs.clone(), recorded_output, self._expert))

    def _fake_output(self, inputs: Tensor) -> Tensor:
        if self._expert is not None:
            return self._expert_output(inputs)
        top_k = self._weights.router_top_k.get(self._name)
        if top_k is not None:
            return self._router_scores(len(inputs), top_k)
        return noise(self._key, len(inputs), self._out_features) * self._recorder.trace.gain

    def _router_scores(self, num_tokens: int, top_k: int) -> Tensor:
        """Return a router's scores for the routing mode of the current trace."""
        trace = self._recorder.trace
        num_experts = self._out_features
        if trace.routing == "fixed":
            return noise(self._key, num_experts).repeat(num_tokens, 1)
        scores = noise(self._key, num_tokens, num_experts)
        if trace.routing == "random":
            return scores * min(trace.gain, _MAX_ROUTER_GAIN)
        chosen = torch.arange(num_tokens * top_k).view(-1, top_k) % num_experts
        preference = torch.full_like(scores, -_MAX_ROUTER_GAIN).scatter(1, chosen, _MAX_ROUTER_GAIN)
        return _ROUND_ROBIN_NOISE * scores + preference

    def _expert_output(self, inputs: Tensor) -> Tensor:
        """Return random columns of the input with random signs, normalized to the gain.

        An expert gets some of the tokens, in any order. So each output row must depend on its
        input row, and not on its index.
        """
        columns, signs = self._random_columns_and_signs
        output = inputs.index_select(1, columns) * signs
        rms = output.square().mean(1, keepdim=True).sqrt().clamp(min=1e-9)
        return output * self._recorder.trace.gain / rms

    @cached_property
    def _random_columns_and_signs(self) -> tuple[Tensor, Tensor]:
        values = noise(self._key, self._out_features)
        columns = (values * 1e6).long() % self._in_features
        return columns, values.sign()
