"""The feed-forward reader finds a layer's MLP, or its routed experts and any shared expert."""

import itertools
from dataclasses import dataclass, replace
from functools import partial

from torch import Tensor

from worker.model import reference
from worker.model.spec import (
    MLP,
    ExpertGroups,
    MoE,
    MoEBranches,
    Projection,
    UnsupportedError,
    Vector,
    map_parts,
)
from worker.model.tracing.fitting import (
    LinearFit,
    best_candidate,
    fit_linear,
)
from worker.model.tracing.readers.config_values import ConfigValues
from worker.model.tracing.readers.mlp import MLPReader
from worker.model.tracing.readers.norm import NormReader
from worker.model.tracing.readers.scales import read_scales
from worker.model.tracing.trace import Call, LinearCall, NormCall, calls_of_type
from worker.model.tracing.tracing_model import TracingModel

_EXPERT_GROUP_NAMES = "^(n|num|topk|num_expert)_group$"  # Examples are n_group and topk_group.
_NUM_BRANCH_NORMS = 4


@dataclass(frozen=True)
class FeedForwardReading:
    """A reading holds a layer's feed-forward parts, and their combined output in the trace."""

    mlp: MLP | None  # Beside routed experts, this is the shared expert.
    moe: MoE | None
    output: Tensor


class FeedForwardReader:
    """This reader explains the linear calls that follow a layer's mixer."""

    def __init__(
        self, tracing_model: TracingModel, config: ConfigValues, norm_reader: NormReader
    ) -> None:
        self._tracing_model = tracing_model
        self._weights = tracing_model.weights
        self._config = config
        self._norm_reader = norm_reader
        self._mlp_reader = MLPReader(tracing_model.tracker.constants)

    def read(
        self, all_calls: list[Call], total: Tensor, other_terms: list[Tensor]
    ) -> FeedForwardReading:
        """Return the parts that made the calls, or decline the model.

        The trace does not hold the combined output of routed experts. So the caller gives `total`,
        which is a weighted sum of that output and of `other_terms`.
        """
        calls = calls_of_type(LinearCall, all_calls)
        if all(call.expert is None for call in calls):
            return FeedForwardReading(self._mlp_reader.read(calls), None, calls[-1].output)

        hidden_states = calls[0].input
        moe, shared_calls = self._read_experts(calls)
        norm_calls = calls_of_type(NormCall, all_calls)
        if shared_calls and len(norm_calls) == _NUM_BRANCH_NORMS:
            return self._read_branches(moe, shared_calls, calls, norm_calls)
        shared_expert = None
        shared_terms = []
        if shared_calls:
            shared_expert = self._mlp_reader.read(shared_calls)
            shared_terms.append(_gated(shared_calls[-1].output, moe.shared_gate, calls))
        known_terms = other_terms + shared_terms
        moe = self._read_routing(moe, hidden_states, total, known_terms)

        # The spec scales the routed experts relative to the shared one, if there is one.
        routed_output = reference.moe(moe, hidden_states, hidden_states)
        scales = read_scales(
            self._config, total, [*known_terms, routed_output], f"the sum after {moe.router.name}"
        )
        shared_scale = scales[-2] if shared_expert else 1.0
        routed_scale = self._config.snap(scales[-1] / shared_scale, 1)
        output = sum(shared_terms, routed_output * routed_scale)
        return FeedForwardReading(shared_expert, replace(moe, scale=routed_scale), output)

    def _read_branches(
        self,
        moe: MoE,
        shared_calls: list[LinearCall],
        calls: list[LinearCall],
        norm_calls: list[NormCall],
    ) -> FeedForwardReading:
        """Read a layer that runs the norms of `MoEBranches`, in the order of its fields."""
        shared_post_norm, router_norm, experts_pre_norm, experts_post_norm = norm_calls
        router_input = next(call.input for call in calls if call.projection is moe.router)

        def fit_router_input(scales: Vector) -> LinearFit:
            return fit_linear(router_input, [router_norm.output * scales.values])

        router_scales = best_candidate(
            self._vectors_near_router(moe, moe.router.in_features),
            lambda scales: fit_router_input(scales).error,
            f"the input of {moe.router.name}",
        )
        [router_scale] = fit_router_input(router_scales).coefficients
        branches = MoEBranches(
            shared_post_norm=self._norm_reader.read(shared_post_norm),
            router_norm=self._norm_reader.read(router_norm),
            router_scales=router_scales,
            router_scale=self._config.snap(router_scale, 1),
            experts_pre_norm=self._norm_reader.read(experts_pre_norm),
            experts_post_norm=self._norm_reader.read(experts_post_norm),
        )
        experts_input = experts_pre_norm.output.view_as(router_input)
        moe = self._read_routing(moe, experts_input, experts_post_norm.input, known_terms=[])
        output = shared_post_norm.output + experts_post_norm.output.view_as(shared_post_norm.output)
        shared_expert = self._mlp_reader.read(shared_calls)
        return FeedForwardReading(shared_expert, replace(moe, branches=branches), output)

    def _read_experts(self, calls: list[LinearCall]) -> tuple[MoE, list[LinearCall]]:
        """Return a MoE whose routing function is not yet read, and the shared expert's calls."""
        routed_calls = [call for call in calls if call.expert is not None]
        first_expert = routed_calls[0].expert
        example = self._mlp_reader.read(
            [call for call in routed_calls if call.expert == first_expert]
        )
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
        vectors = self._vectors_near_router(moe, len(moe.experts))
        # A vector with a value for each expert is a bias, or else it scales the experts' weights.
        forms = [replace(moe, bias=vector) for vector in vectors]
        forms += [replace(moe, expert_scales=vector) for vector in vectors]
        forms.append(moe)
        # Limits on groups come first, since a few tokens may be routed alike without them.
        choices = itertools.product(
            [*self._group_candidates(moe), None], forms, (False, True), (True, False)
        )
        candidates = [
            replace(form, groups=groups, sigmoid=sigmoid, renormalize=renormalize)
            for groups, form, sigmoid, renormalize in choices
        ]

        def error(candidate: MoE) -> float:
            # A fake router's scores do not depend on its input.
            routed_output = reference.moe(candidate, hidden_states, router_input=hidden_states)
            return fit_linear(total, [*known_terms, routed_output]).error

        return best_candidate(candidates, error, f"the routing of {moe.router.name}")

    def _group_candidates(self, moe: MoE) -> list[ExpertGroups]:
        """Return the limits on groups that the config's numbers allow."""
        counts = [int(number) for number in self._config.numbers(_EXPERT_GROUP_NAMES)]
        candidates = []
        for num_groups, top_groups in itertools.permutations(counts, 2):
            group_size, remainder = divmod(len(moe.experts), num_groups)
            if remainder or top_groups > num_groups or top_groups * group_size < moe.top_k:
                continue
            # DeepSeek-V3 scores a group by its best two experts, and DeepSeek-V2 by its best one.
            for scored_experts in (2, 1):
                if scored_experts <= group_size:
                    candidates.append(ExpertGroups(num_groups, top_groups, scored_experts))
        return candidates

    def _vectors_near_router(self, moe: MoE, size: int) -> list[Vector]:
        """Return the vectors of one size in the module that holds the router."""
        # For the router `model.layers.0.mlp.gate.weight`, the block is `model.layers.0.mlp`.
        block_name = moe.router.name.rsplit(".", 2)[0]
        vectors = []
        for vector in self._tracing_model.vectors_in(block_name, recurse=True):
            if len(vector.values) == size and vector.values is not moe.router.bias:
                vectors.append(vector)
        return vectors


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
