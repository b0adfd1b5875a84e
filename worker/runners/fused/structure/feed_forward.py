"""Which feed-forward part a layer has: dense, or routed experts and perhaps a shared one."""

import itertools
from dataclasses import replace

import torch
from torch import Tensor

from worker.runners.fused import layers
from worker.runners.fused.decoder import (
    Dense,
    Experts,
    Projection,
    UnsupportedError,
    Vector,
    with_each,
)
from worker.runners.fused.structure.fitting import best, coefficients, error, same
from worker.runners.fused.structure.trace import Product
from worker.runners.fused.structure.twin import Twin


def read_dense(products: list[Product]) -> Dense:
    *up, down = products
    outputs = {product.projection: product.y for product in up}
    gates = {1: [None], 2: [0, 1]}.get(sum(p.outputs for p in outputs) / down.projection.inputs, [])  # type: ignore[call-overload]
    candidates = (
        Dense(tuple(outputs), down.projection, activation, activated)
        for activation, activated in itertools.product(layers.ACTIVATIONS, gates)
        if len(up) <= 2 and all(same(product.x, up[0].x) for product in up)
    )
    projected = torch.cat([*outputs.values()], 1) if up else down.x
    what = f"the input of {down.projection.name}"
    return best(candidates, lambda part: error(down.x, layers.activate(part, [projected])), what)


def read_experts(twin: Twin, products: list[Product]) -> tuple[Experts, list[Product]]:
    """With any routing, and the products that are left for a shared expert."""
    routed = [product for product in products if product.expert is not None]
    one = read_dense([product for product in routed if product.expert == routed[0].expert])

    def sibling(p: Projection, expert: int) -> Projection | None:
        if not (listed := twin.expert_of(p.name)):
            return twin.projections.get((p.name, expert))
        name = f"{p.name[: listed.start(1)]}{expert}{p.name[listed.end(1) :]}"
        return twin.projections.get((name, None))

    count = next(i for i in itertools.count() if sibling(one.down, i) is None)
    each = [with_each(one, Projection, lambda p, i=i: sibling(p, i) or p) for i in range(count)]  # type: ignore[misc]
    earlier = products[: [p.expert for p in products].index(routed[0].expert)]
    router = next((p for p in reversed(earlier) if p.projection.outputs == count), None)
    if router is None:
        raise UnsupportedError(f"it has no part that routes to {one.down.name}")
    rest = [p for p in products if p.expert is None and p is not router]
    gate = next((p for p in rest if p.projection.outputs == 1), None)
    chosen = sum(len(p.x) for p in routed if p.projection is each[p.expert or 0].down) // len(
        router.x
    )
    twin.routers[router.projection.name] = chosen
    experts = Experts(router.projection, tuple(each), chosen, False, False)
    return replace(experts, shared_gate=gate.projection if gate else None), [
        p for p in rest if p is not gate
    ]


def with_routing(
    twin: Twin, experts: Experts, x: Tensor, total: Tensor, others: list[Tensor]
) -> Experts:
    """`total` is a weighted sum of `others`, and of what the experts make of `x`."""
    block = experts.router.name.rsplit(".", 2)[0]
    module = twin.model.get_submodule(block)
    biases = [
        Vector(f"{block}.{name}", values)
        for name, values in (*module.named_parameters(), *module.named_buffers())
        if values.shape == (len(experts.each),) and values is not experts.router.bias
    ]
    candidates = (
        replace(experts, bias=bias, sigmoid=sigmoid, normalised=normalised)
        for bias, sigmoid, normalised in itertools.product(
            [*biases, None], (False, True), (True, False)
        )
    )
    return best(
        candidates,
        lambda e: coefficients(total, [*others, layers.routed(e, x)])[1],
        f"the routing of {experts.router.name}",
    )
