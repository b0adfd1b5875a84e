"""This module computes MLPs and mixtures of experts."""

import torch
from torch import Tensor

from worker.model.reference.basics import project
from worker.model.reference.operations import TORCH_OPERATIONS, Operations
from worker.model.spec import MLP, ExpertGroups, Layer, MoE


def feed_forward(layer: Layer, x: Tensor, residual: Tensor, ops: Operations) -> Tensor:
    """Compute a layer's MLP, or its routed experts plus any shared expert.

    `x` is the sublayer's input, which is the norm of `residual`.
    """
    if layer.mlp is None and layer.moe is not None and layer.moe.branches is None:
        return moe(layer.moe, x, x, ops)
    shared = mlp(layer.mlp, x, ops) if layer.mlp else torch.zeros_like(x)
    if layer.moe is None:
        return shared
    if layer.moe.shared_gate:
        shared = shared * project(layer.moe.shared_gate, x).sigmoid()
    branches = layer.moe.branches
    if branches is None:
        return shared + moe(layer.moe, x, x, ops)

    router_input = ops.norm(branches.router_norm, residual) * branches.router_scales.values
    router_input = router_input * branches.router_scale
    routed = moe(layer.moe, ops.norm(branches.experts_pre_norm, residual), router_input, ops)
    shared = ops.norm(branches.shared_post_norm, shared)
    return shared + ops.norm(branches.experts_post_norm, routed)


def mlp(spec: MLP, x: Tensor, ops: Operations) -> Tensor:
    return project(spec.down, ops.activate(spec, ops.project_all(spec.up, x)))


def moe(spec: MoE, x: Tensor, router_input: Tensor, ops: Operations = TORCH_OPERATIONS) -> Tensor:
    """Return the weighted sum of each token's routed experts."""
    expert_ids, weights = _route(spec, router_input)
    output = ops.grouped_experts(spec, x, expert_ids, weights) if ops.grouped_experts else None
    return loop_over_experts(spec, x, expert_ids, weights, ops) if output is None else output


def loop_over_experts(
    spec: MoE, x: Tensor, expert_ids: Tensor, weights: Tensor, ops: Operations
) -> Tensor:
    """Run one expert after another, on the tokens that were routed to it."""
    # The (token, expert) pairs are sorted by expert, so that the host waits only for the counts.
    sorted_pairs = expert_ids.flatten().argsort(stable=True)
    all_ids = torch.arange(len(spec.experts), device=x.device)
    counts = (expert_ids.reshape(-1, 1) == all_ids).sum(0).tolist()
    output = torch.zeros_like(x)
    for expert, pairs in zip(spec.experts, sorted_pairs.split(counts), strict=True):
        if len(pairs):
            rows = pairs // spec.top_k
            weighted = mlp(expert, x[rows], ops) * weights.reshape(-1, 1)[pairs]
            output.index_add_(0, rows, weighted.to(x.dtype))
    return output


def _route(spec: MoE, x: Tensor) -> tuple[Tensor, Tensor]:
    """Return each token's experts and their weights, both of shape [tokens, top_k]."""
    router_logits = project(spec.router, x).float()
    scores = router_logits.sigmoid() if spec.sigmoid else router_logits.softmax(-1)
    biased_scores = scores + spec.bias.values if spec.bias else scores
    if spec.groups is not None:
        biased_scores = _within_best_groups(spec.groups, biased_scores)
    expert_ids = biased_scores.topk(spec.top_k).indices
    weights = scores.gather(1, expert_ids)
    if spec.renormalize:
        weights = weights / weights.sum(1, keepdim=True)
    if spec.expert_scales is not None:
        weights = weights * spec.expert_scales.values[expert_ids]
    return expert_ids, spec.scale * weights


def _within_best_groups(groups: ExpertGroups, scores: Tensor) -> Tensor:
    """Return the scores, with minus infinity for each expert outside a token's best groups."""
    by_group = torch.unflatten(scores, 1, (groups.num_groups, -1))
    group_scores = by_group.topk(groups.scored_experts).values.sum(-1)
    best_groups = group_scores.topk(groups.top_groups).indices
    is_excluded = torch.ones_like(group_scores, dtype=torch.bool).scatter(1, best_groups, False)
    return by_group.masked_fill(is_excluded[..., None], -torch.inf).flatten(1)
