"""From one quiet forward of the twin to a decoder that explains it. proof.py has the last word."""

from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor

from worker.runners.fused import layers
from worker.runners.fused.decoder import Branch, Decoder, Layer, Norm, UnsupportedError
from worker.runners.fused.structure.attention import AttentionReader
from worker.runners.fused.structure.feed_forward import read_dense, read_experts, with_routing
from worker.runners.fused.structure.fitting import CLOSE, best, coefficients, same
from worker.runners.fused.structure.norms import read_norm
from worker.runners.fused.structure.settings import Settings
from worker.runners.fused.structure.twin import Event, Lookup, Normed, Product, Trace, Twin

E = TypeVar("E", bound=Event)


def _only(kind: type[E], events: list[Event]) -> list[E]:
    return [event for event in events if isinstance(event, kind)]


class Reader:
    def __init__(self, twin: Twin, settings: Settings, trace: Trace) -> None:
        self._twin, self._settings, self._trace = twin, settings, trace
        self._attention = AttentionReader(settings)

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
            head=head.projection,
            embedding_scale=self._weights(embedded, [e.y for e in (tokens, positions) if e])[0],
            positions=positions.table if positions else None,
            first_position=int(positions.ids[0]) if positions else 0,
            first_norm=self._norm(opening[0] if opening else None),
            final_scale=self._weights(head.x, [final[0].y])[0] if final else 1.0,
            logit_scale=scale,
            logit_cap=cap,
        )

    def _stream(self, stage: list[Event], index: int) -> Tensor:
        if not stage or isinstance(stage[0], Lookup):
            raise UnsupportedError(f"it has no part for layer {index}")
        return stage[0].x.reshape(-1, stage[0].x.shape[-1])

    def _layer(self, index: int, events: list[Event], stream: Tensor, following: Tensor) -> Layer:
        products, norms = _only(Product, events), _only(Normed, events)
        count = next((i for i, p in enumerate(products) if not same(p.x, products[0].x)), 0)
        if not 1 <= count <= 3 or len(products) < count + 3:
            raise UnsupportedError(f"layer {index} is not attention and then a feed-forward part")
        qkv, out, rest = products[:count], products[count], products[count + 1 :]
        order = list(map(id, events))
        within = _only(Normed, events[order.index(id(qkv[0])) : order.index(id(out))])
        attention = self._attention.read(qkv, [read_norm(n, self._settings) for n in within], out)

        x, experts = rest[0].x, None
        if any(product.expert is not None for product in rest):
            experts, rest = read_experts(self._twin, rest)
        dense = read_dense(rest) if rest else None
        before = [next((n for n in norms if same(n.y, given)), None) for given in (qkv[0].x, x)]
        after = next((n for n in norms if same(n.x, out.y)), None)
        closing = events[-1] if isinstance(events[-1], Normed) else None

        # The layer adds these to the stream, or the feed-forward ones go through a norm first.
        attended, fed = after.y if after else out.y, [rest[-1].y] if rest else []
        total, others = (closing.x, []) if closing else (following - stream, [attended])
        if experts and experts.shared_gate and fed:
            fed = [
                fed[0]
                * next(p.y for p in products if p.projection is experts.shared_gate).sigmoid()
            ]
        if experts:
            experts = with_routing(self._twin, experts, x, total, others + fed)
            fed.append(layers.routed(experts, x))
            weights = self._weights(total, others + fed)[len(others) :]
            base = weights[0] if dense else 1.0
            experts = replace(experts, scale=self._settings.snap(weights[-1] / base, 1))
            fed = [sum(fed[:-1], fed[-1] * experts.scale)]
        scales = self._weights(
            following - stream, [attended, closing.y if closing else fed[0]], index
        )
        return Layer(
            attention,
            Branch(self._norm(before[0]), self._norm(after), scales[0]),
            dense,
            experts,
            Branch(self._norm(before[1]), self._norm(closing), scales[1]),
            parallel=same(before[1].x if before[1] else x, stream),
        )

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
        cap = best([0.0, *self._settings.numbers("cap")], lambda cap: fit(cap)[1], "the logits")
        return self._settings.snap(fit(cap)[0][0], 1, within=1e-5), cap

    def _norm(self, event: Normed | None) -> Norm | None:
        return read_norm(event, self._settings) if event else None
