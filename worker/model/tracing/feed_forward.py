"""Which feed-forward part a layer has: dense, or routed experts and perhaps a shared one."""

import itertools
from dataclasses import replace

import torch
from torch import Tensor

from worker.model import reference
from worker.model.spec import (
    MLP,
    MoE,
    Projection,
    UnsupportedError,
    Vector,
    map_parts,
)
from worker.model.tracing.fitting import best, coefficients, error, same
from worker.model.tracing.trace import Product
from worker.model.tracing.tracing_model import TracingModel


def read_dense(products: list[Product]) -> MLP:
    *up, down = products
    outputs = {product.projection: product.y for product in up}
    gates = {1: [None], 2: [0, 1]}.get(
        sum(p.out_features for p in outputs) / down.projection.in_features, []
    )  # type: ignore[call-overload]
    candidates = (
        MLP(tuple(outputs), down.projection, activation, activated)
        for activation, activated in itertools.product(reference.ACTIVATIONS, gates)
        if len(up) <= 2 and all(same(product.x, up[0].x) for product in up)
    )
    projected = torch.cat([*outputs.values()], 1) if up else down.x
    what = f"the input of {down.projection.name}"
    return best(candidates, lambda part: error(down.x, reference.activate(part, [projected])), what)


def read_experts(twin: TracingModel, products: list[Product]) -> tuple[MoE, list[Product]]:
    """With any routing, and the products that are left for a shared expert."""
    routed = [product for product in products if product.expert is not None]
    one = read_dense([product for product in routed if product.expert == routed[0].expert])

    def sibling(p: Projection, expert: int) -> Projection | None:
        if not (listed := twin.expert_of(p.name)):
            return twin.projections.get((p.name, expert))
        name = f"{p.name[: listed.start(1)]}{expert}{p.name[listed.end(1) :]}"
        return twin.projections.get((name, None))

    count = next(i for i in itertools.count() if sibling(one.down, i) is None)
    each = [map_parts(one, Projection, lambda p, i=i: sibling(p, i) or p) for i in range(count)]  # type: ignore[misc]
    earlier = products[: [p.expert for p in products].index(routed[0].expert)]
    router = next((p for p in reversed(earlier) if p.projection.out_features == count), None)
    if router is None:
        raise UnsupportedError(f"it has no part that routes to {one.down.name}")
    rest = [p for p in products if p.expert is None and p is not router]
    gate = next((p for p in rest if p.projection.out_features == 1), None)
    chosen = sum(len(p.x) for p in routed if p.projection is each[p.expert or 0].down) // len(
        router.x
    )
    twin.routers[router.projection.name] = chosen
    experts = MoE(router.projection, tuple(each), chosen, False, False)
    return replace(experts, shared_gate=gate.projection if gate else None), [
        p for p in rest if p is not gate
    ]


def with_routing(
    twin: TracingModel, experts: MoE, x: Tensor, total: Tensor, others: list[Tensor]
) -> MoE:
    """`total` is a weighted sum of `others`, and of what the experts make of `x`."""
    block = experts.router.name.rsplit(".", 2)[0]
    module = twin.model.get_submodule(block)
    biases = [
        Vector(f"{block}.{name}", values)
        for name, values in (*module.named_parameters(), *module.named_buffers())
        if values.shape == (len(experts.experts),) and values is not experts.router.bias
    ]
    candidates = (
        replace(experts, bias=bias, sigmoid=sigmoid, renormalize=normalised)
        for bias, sigmoid, normalised in itertools.product(
            [*biases, None], (False, True), (True, False)
        )
    )
    return best(
        candidates,
        lambda e: coefficients(total, [*others, reference.moe(e, x)])[1],
        f"the routing of {experts.router.name}",
    )
