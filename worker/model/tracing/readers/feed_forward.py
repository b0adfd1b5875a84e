"""The feed-forward reader finds a layer's MLP, or its routed experts and any shared expert."""

import itertools
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from worker.model import reference
from worker.model.spec import MLP, MoE, Projection, UnsupportedError, Vector, map_parts
from worker.model.tracing.fitting import best_candidate, fit_linear, relative_error, same_values
from worker.model.tracing.readers.config_values import ConfigValues
from worker.model.tracing.readers.scales import read_scales
from worker.model.tracing.trace import LinearCall
from worker.model.tracing.tracing_model import TracingModel


@dataclass(frozen=True)
class FeedForwardReading:
    """A reading holds a layer's feed-forward parts, and their combined output in the trace."""

    mlp: MLP | None  # Beside routed experts, this is the shared expert.
    moe: MoE | None
    output: Tensor


class FeedForwardReader:
    """This reader explains the linear calls that follow a layer's mixer."""

    def __init__(self, tracing_model: TracingModel, config: ConfigValues) -> None:
        self._model = tracing_model.model
        self._weights = tracing_model.weights
        self._config = config

    def read(
        self, calls: list[LinearCall], total: Tensor, other_terms: list[Tensor]
    ) -> FeedForwardReading:
        """Return the parts that made the calls, or decline the model.

        The trace does not hold the combined output of routed experts. So the caller gives `total`,
        which is a weighted sum of that output and of `other_terms`.
        """
        if all(call.expert is None for call in calls):
            return FeedForwardReading(_read_mlp(calls), None, calls[-1].output)

        hidden_states = calls[0].input
        moe, shared_calls = self._read_experts(calls)
        shared_expert = None
        shared_terms = []
        if shared_calls:
            shared_expert = _read_mlp(shared_calls)
            shared_terms.append(_gated(shared_calls[-1].output, moe.shared_gate, calls))
        known_terms = other_terms + shared_terms
        moe = self._read_routing(moe, hidden_states, total, known_terms)

        # The spec scales the routed experts relative to the shared one, if there is one.
        routed_output = reference.moe(moe, hidden_states)
        scales = read_scales(self._config, total, [*known_terms, routed_output])
        shared_scale = scales[-2] if shared_expert else 1.0
        routed_scale = self._config.snap(scales[-1] / shared_scale, 1)
        output = sum(shared_terms, routed_output * routed_scale)
        return FeedForwardReading(shared_expert, replace(moe, scale=routed_scale), output)

    def _read_experts(self, calls: list[LinearCall]) -> tuple[MoE, list[LinearCall]]:
        """Return a MoE whose routing function is not yet read, and the shared expert's calls."""
        routed_calls = [call for call in calls if call.expert is not None]
        first_expert = routed_calls[0].expert
        example = _read_mlp([call for call in routed_calls if call.expert == first_expert])
        experts = self._all_experts_like(example)

        # The router is the last matrix before the experts that has one output for each of them.
        earlier_calls = calls[: calls.index(routed_calls[0])]
        router = _first_with_outputs(len(experts), earlier_calls[::-1])
        if router is None:
            raise UnsupportedError(f"no router was found for {example.down.name}")
        top_k = _count_routed_tokens(experts, routed_calls) // len(router.input)
        self._weights.router_top_k[router.projection.name] = top_k

        shared_calls = [call for call in calls if call.expert is None and call is not router]
        shared_gate = _first_with_outputs(1, shared_calls)
        if shared_gate is not None:
            shared_calls.remove(shared_gate)
        moe = MoE(
            router=router.projection,
            experts=experts,
            top_k=top_k,
            sigmoid=False,
            renormalize=False,
            shared_gate=shared_gate.projection if shared_gate else None,
        )
        return moe, shared_calls

    def _all_experts_like(self, example: MLP) -> tuple[MLP, ...]:
        """Return a copy of one expert for each expert of its block, with that one's weights."""

        def counterpart(projection: Projection, expert: int) -> Projection:
            return self._weights.counterpart(projection, expert) or projection

        experts: list[MLP] = []
        while self._weights.counterpart(example.down, len(experts)) is not None:
            in_this_expert = partial(counterpart, expert=len(experts))
            experts.append(map_parts(example, Projection, in_this_expert))
        return tuple(experts)

    def _read_routing(
        self, moe: MoE, hidden_states: Tensor, total: Tensor, known_terms: list[Tensor]
    ) -> MoE:
        """Return the MoE with the routing for which `total` is a weighted sum of all the terms."""
        biases = [*self._routing_bias_candidates(moe), None]
        candidates = []
        for bias, sigmoid, renormalize in itertools.product(biases, (False, True), (True, False)):
            candidates.append(replace(moe, bias=bias, sigmoid=sigmoid, renormalize=renormalize))

        def error(candidate: MoE) -> float:
            routed_output = reference.moe(candidate, hidden_states)
            return fit_linear(total, [*known_terms, routed_output]).error

        return best_candidate(candidates, error, f"the routing of {moe.router.name}")

    def _routing_bias_candidates(self, moe: MoE) -> list[Vector]:
        """Return the vectors near the router that have one value for each expert."""
        # For the router `model.layers.0.mlp.gate.weight`, the block is `model.layers.0.mlp`.
        block_name = moe.router.name.rsplit(".", 2)[0]
        block = self._model.get_submodule(block_name)
        biases = []
        for name, values in (*block.named_parameters(), *block.named_buffers()):
            if values.shape == (len(moe.experts),) and values is not moe.router.bias:
                biases.append(Vector(f"{block_name}.{name}", values))
        return biases


def _read_mlp(calls: list[LinearCall]) -> MLP:
    """Return the MLP whose down projection is the last call, and whose up projections the rest."""
    *up_calls, down_call = calls
    outputs = {call.projection: call.output for call in up_calls}
    projected = torch.cat(list(outputs.values()), 1) if outputs else down_call.input

    candidates = []
    has_one_input = all(same_values(call.input, up_calls[0].input) for call in up_calls)
    if len(up_calls) <= 2 and has_one_input:
        up = tuple(outputs)
        down = down_call.projection
        for activation in reference.ACTIVATIONS:
            for gate_half in _gate_half_candidates(up, down):
                candidates.append(MLP(up, down, activation, gate_half))

    def error(candidate: MLP) -> float:
        return relative_error(down_call.input, reference.activate(candidate, [projected]))

    return best_candidate(candidates, error, f"the input of {down_call.projection.name}")


def _gate_half_candidates(up: tuple[Projection, ...], down: Projection) -> list[int | None]:
    """Return the values of `MLP.gate_half` that the sizes allow. A gated MLP is twice as wide."""
    up_size = sum(projection.out_features for projection in up)
    if up_size == down.in_features:
        return [None]
    if up_size == 2 * down.in_features:
        return [0, 1]
    return []


def _first_with_outputs(out_features: int, calls: list[LinearCall]) -> LinearCall | None:
    """Return the first call to a matrix that has this many outputs."""
    for call in calls:
        if call.projection.out_features == out_features:
            return call
    return None


def _count_routed_tokens(experts: tuple[MLP, ...], routed_calls: list[LinearCall]) -> int:
    """Return how many tokens the experts got in all. A token counts once for each expert."""
    count = 0
    for call in routed_calls:
        if call.expert is not None and call.projection is experts[call.expert].down:
            count += len(call.input)
    return count


def _gated(shared_output: Tensor, gate: Projection | None, calls: list[LinearCall]) -> Tensor:
    """Return a shared expert's output times the sigmoid of its gate, if it has a gate."""
    if gate is None:
        return shared_output
    gate_call = next(call for call in calls if call.projection is gate)
    return shared_output * gate_call.output.sigmoid()
