"""Which attention turns a layer's projected row into the input of its output matrix."""

import contextlib
import itertools
from collections.abc import Collection, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from worker.loading.introspection import declared_context, original_context, rope_settings
from worker.model import reference
from worker.model.rope import Rotary, alibi_slopes
from worker.model.spec import Attention, Heads, Norm, Projection
from worker.model.tracing.config_values import ConfigValues
from worker.model.tracing.fitting import CLOSE, best, coefficients, error
from worker.model.tracing.trace import Product

_LIMITED = ("dynamic", "longrope")
_SMALLEST_BASE = 10


class AttentionReader:
    def __init__(self, settings: ConfigValues, rotary_bases: Collection[float]) -> None:
        self._settings = settings
        self._rotary_bases = sorted(base for base in rotary_bases if base > _SMALLEST_BASE)
        self._rotaries: dict[int, list[Rotary | None]] = {}
        self._slopes: dict[tuple[int, int], list[Tensor | None]] = {}
        self._found: list[Attention] = []
        self._last: tuple[Attention, list[Projection], list[Norm]] | None = None

    def read(self, qkv: list[Product], norms: list[Norm], out: Product) -> Attention:
        outputs = {product.projection: product.y for product in qkv}
        positions = torch.arange(len(out.x))[None]

        def split(a: Attention) -> tuple[Tensor, Tensor, Tensor]:
            angles = (
                torch.from_numpy(a.rotary.prompt_angles(0, len(out.x)))
                if a.rotary
                else torch.empty(0)
            )
            return reference.rotated_heads(a, [outputs[p] for p in a.qkv], angles)

        def miss(a: Attention) -> float:
            q, k, v = split(a)
            mask = reference.attention_mask(a, positions, len(q), q.dtype)
            return error(out.x, reference.attend_to(a, q, k[None], v[None], mask))

        def candidates() -> Iterator[Attention]:
            yield from self._like_the_last(qkv, norms, out)
            shapes = []
            for a in self._shapes(qkv, norms, out):
                # The first token sees only itself, so it gets its own value.
                own = split(a)[2][0].repeat_interleave(a.heads.group_size, 0)
                shapes += [a] * (error(out.x[0], own) < CLOSE)
            for a, before in itertools.product(shapes, self._found):
                if a.heads == before.heads:
                    yield replace(
                        a,
                        rotary=before.rotary,
                        alibi_slopes=before.alibi_slopes,
                        scale=before.scale,
                    )
            for a in shapes:
                for rotary, slopes in self._positions(a.heads):
                    placed = replace(a, rotary=rotary, alibi_slopes=slopes)
                    yield replace(placed, scale=self._scale(placed, *split(placed), out.x))

        found = best(candidates(), miss, f"the attention before {out.projection.name}")
        if not any(a.rotary is found.rotary and a.heads == found.heads for a in self._found):
            self._found.append(found)
        self._last = found, [product.projection for product in qkv], norms
        return found

    def _like_the_last(
        self, qkv: list[Product], norms: list[Norm], out: Product
    ) -> Iterator[Attention]:
        """Most layers are like the one before, with other weights."""
        if self._last is None:
            return
        last, projections, last_norms = self._last
        sizes = [p.out_features for p in projections], [len(norm.weight) for norm in last_norms]
        if sizes != (
            [p.projection.out_features for p in qkv],
            [len(norm.weight) for norm in norms],
        ):
            return
        own = dict(zip(last_norms, norms, strict=True))
        yield replace(
            last,
            qkv=tuple(qkv[projections.index(p)].projection for p in last.qkv),
            out=out.projection,
            q_norm=own[last.q_norm] if last.q_norm else None,
            k_norm=own[last.k_norm] if last.k_norm else None,
        )

    def _shapes(self, qkv: list[Product], norms: list[Norm], out: Product) -> Iterator[Attention]:
        queries, total = out.projection.in_features, sum(p.projection.out_features for p in qkv)
        orders = list(itertools.permutations(p.projection for p in qkv))
        for count in map(int, self._settings.numbers("head")):
            if not count or queries % count or (total - queries) % (2 * (dim := queries // count)):
                continue
            if (kv := (total - queries) // (2 * dim)) < 1 or count % kv:
                continue
            own = count // kv * dim
            layouts = [  # all queries first, then keys and values apart or in pairs; or by KV head
                Heads(count, kv, dim, own, queries, queries + kv * dim, dim),
                Heads(count, kv, dim, own, queries, queries + dim, 2 * dim),
                Heads(count, kv, dim, own + 2 * dim, own, own + dim, own + 2 * dim),
            ]
            pairs = list(itertools.permutations(norms)) if norms else [(None, None)]
            for heads, order, pair in itertools.product(layouts[: 4 - len(qkv)], orders, pairs):
                whole = heads is layouts[0]  # only there can one norm span all heads
                if len(pair) == 2 and all(
                    n is None
                    or (len(n.weight) in (dim, size) and n.group_size in (dim, size * whole))
                    for n, size in zip(pair, (queries, kv * dim), strict=True)
                ):
                    yield Attention(order, out.projection, heads, 1.0, *pair)

    def _scale(self, a: Attention, q: Tensor, k: Tensor, v: Tensor, mixed: Tensor) -> float:
        """The second token's output lies between two values, at a point that the scale sets."""
        k, v = (part[:2].repeat_interleave(a.heads.group_size, 1).double() for part in (k, v))
        toward = v[0] - v[1]
        share = ((mixed[1].view_as(toward) - v[1]) * toward).sum(1) / toward.square().sum(1)
        share = share.clamp(1e-9, 1 - 1e-9)
        odds = share.logit() + (0 if a.alibi_slopes is None else a.alibi_slopes)
        trust = share * (1 - share)
        [scale], _ = coefficients(odds * trust, [(q[1] * (k[0] - k[1])).sum(1) * trust])
        return self._settings.snap(
            scale, a.heads.head_dim**-0.5, 1, 1 / a.heads.head_dim, within=1e-3
        )

    def _positions(self, heads: Heads) -> Iterator[tuple[Rotary | None, Tensor | None]]:
        if heads.head_dim not in self._rotaries:
            self._rotaries[heads.head_dim] = [*self._each_rotary(heads.head_dim), None]
        yield from ((rotary, None) for rotary in self._rotaries[heads.head_dim])
        for steepness in dict.fromkeys([8, *self._settings.numbers("alibi")]):
            for factor in (1, heads.head_dim**-0.5):
                yield None, alibi_slopes(heads.num_heads, steepness) * factor

    def _each_rotary(self, head_dim: int) -> Iterator[Rotary]:
        """Scaled ones first: within its original context, dynamic NTK looks like none."""
        settings, config = self._settings, self._settings.config
        tables = [rope_settings(t) for t in settings.tables() if t.keys() & {"type", "rope_type"}]
        ratios = [1, *settings.numbers("rope_ratio")]
        named = [*settings.numbers("theta|(rope|rotary).*base|freq"), 1e4]
        thetas = [theta * ratio for theta in named for ratio in ratios] + self._rotary_bases
        shares = [1, *settings.numbers("rotary|rope_pct|rope_dim"), 0.5]
        dims = [int(share * head_dim if share <= 1 else share) for share in shares]
        declared, original = declared_context(config) or 0, original_context(config)
        for table, theta, dim, adjacent in itertools.product(
            [*(t for t in tables if t["rope_type"] != "default"), {"rope_type": "default"}],
            dict.fromkeys(thetas),
            dict.fromkeys(dim for dim in dims if 0 < dim <= head_dim and dim % 2 == 0),
            (False, True),
        ):
            own = {**table, "rope_theta": theta, "partial_rotary_factor": 1.0}
            limit = original if own["rope_type"] in _LIMITED else None
            if own["rope_type"] == "longrope":
                own["original_max_position_embeddings"] = limit
            rotary = Rotary(dim, adjacent, own, declared, limit)
            with contextlib.suppress(Exception):  # a kind, or a size, that transformers lacks
                if rotary.prompt_angles(0, 1).shape == (1, dim):
                    yield rotary
