"""From one quiet forward of the twin to a decoder that explains it. proof.py has the last word."""

from dataclasses import dataclass, replace
from typing import TypeVar

import torch
from torch import Tensor

from worker.model import reference
from worker.model.spec import (
    MLP,
    Decoder,
    Layer,
    MoE,
    Norm,
    Residual,
    UnsupportedError,
)
from worker.model.tracing.attention import AttentionReader
from worker.model.tracing.config_values import ConfigValues
from worker.model.tracing.feed_forward import read_dense, read_experts, with_routing
from worker.model.tracing.fitting import CLOSE, best, coefficients, same
from worker.model.tracing.norms import NormReader
from worker.model.tracing.trace import Event, Lookup, Normed, Product, Repeat, Trace
from worker.model.tracing.tracing_model import TracingModel

E = TypeVar("E", bound=Event)


def _only(kind: type[E], events: list[Event]) -> list[E]:
    return [event for event in events if isinstance(event, kind)]


@dataclass(frozen=True)
class _FeedForward:
    dense: MLP | None
    experts: MoE | None
    output: Tensor


class Reader:
    def __init__(self, twin: TracingModel, settings: ConfigValues, trace: Trace) -> None:
        self._twin, self._settings, self._trace = twin, settings, trace
        self._constants = twin.dataflow.constants
        self._attention = AttentionReader(settings, self._constants.rotary_bases)
        self._norms = NormReader(settings)
        self._feed_forward: dict[int, _FeedForward] = {}

    def decoder(self) -> Decoder:
        first, *stages, last = self._trace.stages
        lookups, heads, final = _only(Lookup, first), _only(Product, last), _only(Normed, last)
        if len(lookups) not in (1, 2) or _only(Product, first) or len(_only(Normed, first)) > 1:
            raise UnsupportedError("it has no part for what comes before the first layer")
        if len(heads) != 1 or len(final) > 1:
            raise UnsupportedError("it has no part for what comes after the last layer")
        # The stream as each stage finds it: the first norm or product of each one reads it.
        streams = [self._stream(stage, index) for index, stage in enumerate([*stages, last])]
        found = map(self._layer, range(len(stages)), stages, streams, streams[1:])
        head, opening = heads[0], _only(Normed, first)
        positions = next((e for e in lookups if bool((e.ids.diff() == 1).all())), None)
        tokens = next(e for e in lookups if e is not positions)
        embedded = opening[0].x if opening else streams[0]
        scale, cap = self._logits(head.y)
        return Decoder(
            embedding=tokens.table,
            layers=tuple(found),
            final_norm=self._norm(final[0] if final else None),
            lm_head=head.projection,
            embedding_scale=self._weights(embedded, [e.y for e in (tokens, positions) if e])[0],
            position_embedding=positions.table if positions else None,
            first_position=int(positions.ids[0]) if positions else 0,
            embedding_norm=self._norm(opening[0] if opening else None),
            final_scale=self._weights(head.x, [final[0].y])[0] if final else 1.0,
            logit_scale=scale,
            logit_softcap=cap,
        )

    def _stream(self, stage: list[Event], index: int) -> Tensor:
        if not stage or isinstance(stage[0], Lookup):
            raise UnsupportedError(f"it has no part for layer {index}")
        return stage[0].x.reshape(-1, stage[0].x.shape[-1])

    def _layer(self, index: int, events: list[Event], stream: Tensor, following: Tensor) -> Layer:
        products = _only(Product, events)
        norms = _only(Normed, events)
        repeat = next(iter(_only(Repeat, events)), None)
        count = next((i for i, p in enumerate(products) if not same(p.x, products[0].x)), 0)
        has_feed_forward = len(products) == count + 1 if repeat else len(products) >= count + 3
        if not 1 <= count <= 3 or not has_feed_forward:
            raise UnsupportedError(f"layer {index} is not attention and then a feed-forward part")
        qkv, out, rest = products[:count], products[count], products[count + 1 :]
        order = list(map(id, events))
        within = _only(Normed, events[order.index(id(qkv[0])) : order.index(id(out))])
        attention = self._attention.read(qkv, list(map(self._norms.read, within)), out)

        x = repeat.x if repeat else rest[0].x
        before = [next((n for n in norms if same(n.y, given)), None) for given in (qkv[0].x, x)]
        after = next((n for n in norms if same(n.x, out.y)), None)
        closing = events[-1] if isinstance(events[-1], Normed) else None
        attended = after.y if after else out.y

        # The layer adds both results to the stream, or the second goes through a norm first.
        added = following - stream
        if repeat:
            fed = self._feed_forward[repeat.original.layer]
        elif closing:
            fed = self._read_feed_forward(rest, closing.x, [])
        else:
            fed = self._read_feed_forward(rest, added, [attended])
        self._feed_forward[index] = fed
        scales = self._weights(added, [attended, closing.y if closing else fed.output], index)
        return Layer(
            attention,
            Residual(self._norm(before[0]), self._norm(after), scales[0]),
            fed.dense,
            fed.experts,
            Residual(self._norm(before[1]), self._norm(closing), scales[1]),
            parallel=same(before[1].x if before[1] else x, stream),
        )

    def _read_feed_forward(
        self, products: list[Product], total: Tensor, others: list[Tensor]
    ) -> _FeedForward:
        """`total` is a weighted sum of `others` and of this part's output."""
        if all(product.expert is None for product in products):
            return _FeedForward(read_dense(products), None, products[-1].y)
        x = products[0].x
        experts, rest = read_experts(self._twin, products)
        dense = read_dense(rest) if rest else None
        shared = [rest[-1].y] if rest else []
        if experts.shared_gate and shared:
            gate = next(p.y for p in products if p.projection is experts.shared_gate)
            shared = [shared[0] * gate.sigmoid()]
        experts = with_routing(self._twin, experts, x, total, others + shared)
        routed = reference.moe(experts, x)
        weights = self._weights(total, [*others, *shared, routed])[len(others) :]
        scale = self._settings.snap(weights[-1] / (weights[0] if dense else 1.0), 1)
        return _FeedForward(dense, replace(experts, scale=scale), sum(shared, routed * scale))

    def _weights(self, total: Tensor, terms: list[Tensor], layer: int | None = None) -> list[float]:
        weights, left = coefficients(total, terms)
        if left > 10 * CLOSE:
            where = "outside its layers" if layer is None else f"in layer {layer}"
            raise UnsupportedError(f"it has no part for the way that results are added {where}")
        return [self._settings.snap(weight, 1, within=1e-5) for weight in weights]

    def _logits(self, raw: Tensor) -> tuple[float, float]:
        def fit(cap: float) -> tuple[list[float], float]:
            logits = self._trace.logits.double()
            return coefficients(torch.atanh(logits / cap) * cap if cap else logits, [raw])

        if self._trace.logits.shape != raw.shape:
            raise UnsupportedError("its logits are not those of its last product")
        cap = best([0.0, *self._constants.soft_caps], lambda cap: fit(cap)[1], "the logits")
        return self._settings.snap(fit(cap)[0][0], 1, within=1e-5), cap

    def _norm(self, event: Normed | None) -> Norm | None:
        return self._norms.read(event) if event else None
