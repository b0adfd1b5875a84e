"""Running a decoder's parts beside the twin, where a probe of the real model would be blind.

Every matrix of every layer must be given the same input on both sides: under loud noise, for
caps and clips, and after a long past, for windows and for whatever starts at some position.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from worker.engine.sequence import Sequence
from worker.engine.step import Chunk
from worker.errors import summary
from worker.loading.anatomy import declared_context, original_context
from worker.runners.fused import layers
from worker.runners.fused.decoder import Attention, Decoder, Norm, UnsupportedError, with_each
from worker.runners.fused.structure.far import Past
from worker.runners.fused.structure.fitting import CLOSE, error
from worker.runners.fused.structure.settings import Settings
from worker.runners.fused.structure.twin import Trace, Twin
from worker.runners.generic.model_calls import ModelCalls

_GAINS = (1.0, 8.0, 3000.0)
_FARTHEST = 16_384  # keys, unless the config has a longer window
_CHUNK = 3
_DRIFT = 2e-7  # of the error allowed, for each position: float32 angles are no better

Cached = dict[int, tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class _Trial:
    where: str
    theirs: Trace
    ours: Callable[[Decoder], Trace]
    tolerance: float

    def errors(self, decoder: Decoder) -> dict[str, float]:
        ours = self.ours(decoder)
        given, nothing = ours.inputs(), torch.empty(0)
        errors = {
            f"the input of {name}": error(x, given.get(name, nothing))
            for name, x in self.theirs.inputs().items()
        }
        return {**errors, "the logits": error(self.theirs.logits, ours.logits)}


class Prover:
    def __init__(
        self, twin: Twin, settings: Settings, calls: ModelCalls, tokens: list[int]
    ) -> None:
        self._twin, self._settings, self._calls, self._tokens = twin, settings, calls, tokens
        self._cache_slides = False
        self._windows = [
            int(size) for size in settings.numbers("window") if size > len(tokens) // 2
        ]

    def short(self, gain: float) -> Trace:
        return self._twin.record(lambda: self._calls.reference(self._tokens), gain)

    def prove(self, decoder: Decoder, context: int) -> tuple[Decoder, int]:
        """The decoder with its caps, clips and windows; and the longest past that was tried."""
        caps, clips = ([0.0, *self._settings.numbers(name)] for name in ("cap", "clip"))
        bounds = [{"cap": cap, "clip": clip} for cap in caps for clip in clips]
        loud = [self._short_trial(gain) for gain in _GAINS]
        decoder = _refined(decoder, loud, bounds)
        # Versions of the old mask helper differ by one key.
        windows = [{"window": size + extra} for size in self._windows for extra in (0, 1)]

        config = self._settings.config
        declared = declared_context(config) or context
        longest = max([_FARTHEST, *(size + 64 for size in self._windows if size < context)])
        limit = original_context(config) or context
        lengths = {min(context, longest, n) for n in (limit, declared, context)}
        lengths |= {min(context, limit + 64)} if longest <= limit < context else set()
        trials = list(self._far_trials(sorted(lengths), declared, decoder))
        decoder = _refined(decoder, trials, [{"window": 0}, *windows])
        has_window = any(layer.attention.window for layer in decoder.layers)
        if self._cache_slides and not has_window and min(self._windows, default=0) < context:
            raise UnsupportedError("its cache has a window that its masks do not")
        if context > max(lengths):
            ends = sorted({min(context, declared), context})
            _refined(decoder, [trial for end in ends for trial in self._shifted_trial(end)], [])
        return decoder, max(lengths)

    def _short_trial(self, gain: float) -> _Trial:
        where = "on short input" if gain == 1 else "on large values"
        ours = lambda decoder: self._run(decoder, self._chunk(0), gain, {}, None)  # noqa: E731
        return _Trial(where, self.short(gain), ours, CLOSE if gain == 1 else 10 * CLOSE)

    def _far_trials(self, lengths: list[int], declared: int, decoder: Decoder) -> Iterator[_Trial]:
        """Old code may take only one token after a past. If it takes more, they must agree too."""
        count, self._twin.trace = len(self._tokens), Trace(1.0)
        caches = self._prefill(count), self._prefill(count - 1)
        sizes = [1]
        with contextlib.suppress(Exception):
            trial = self._far_trial(caches, count + 1 + _CHUNK, _CHUNK)
            sizes += [_CHUNK] * (max(trial.errors(decoder).values()) <= trial.tolerance)
        for length, new in ((n, new) for n in lengths if n > count + _CHUNK for new in sizes):
            try:
                yield self._far_trial(caches, length, new)
            except Exception as problem:
                # Past its declared context, code may simply run out of its table of angles.
                if length <= declared or decoder.positions:
                    raise UnsupportedError(
                        f"its code cannot be tried at {length} tokens ({summary(problem)})"
                    ) from problem

    def _far_trial(self, caches: tuple[object, object], length: int, new: int) -> _Trial:
        past = Past(length - new, self._windows)
        tokens = [self._tokens[i % len(self._tokens)] for i in range(length)]
        cache = past.as_cache(*caches, len(self._tokens))
        theirs = self._twin.record(
            lambda: self._calls.step(torch.tensor([tokens]), new, cache, [length])[0], 1.0
        )

        def ours(decoder: Decoder) -> Trace:
            cached: Cached = {}
            self._run(decoder, self._chunk(0), 1.0, cached, None)
            chunk = Chunk(Sequence(tokens, prompt_length=length), length - new, length)
            return self._run(decoder, chunk, 1.0, cached, past)

        return _Trial(f"at {length} tokens", theirs, ours, CLOSE + _DRIFT * length)

    def _shifted_trial(self, length: int) -> Iterator[_Trial]:
        """Beyond the longest past, code that takes positions can still be asked about them."""
        model, chunk = self._twin.model, self._chunk(length - len(self._tokens))
        if "position_ids" in inspect.signature(model.forward).parameters:
            positions = torch.arange(chunk.start, chunk.end)[None]
            try:
                theirs = self._twin.record(
                    lambda: self._calls.reference(self._tokens, positions), 1.0
                )
            except IndexError:  # its table of angles goes by the number of keys
                return
            ours = lambda decoder: self._run(decoder, chunk, 1.0, {}, None)  # noqa: E731
            yield _Trial(f"at position {length}", theirs, ours, CLOSE + _DRIFT * length)

    def _prefill(self, count: int) -> object:
        """Into a cache that forgets nothing, so that a window must show in the mask."""
        ids = torch.tensor([self._tokens[:count]])
        cache = self._calls.step(ids, count, None, [count])[1]
        self._cache_slides = isinstance(cache, Cache) and any(cache.is_sliding)
        if cache is None or isinstance(cache, Cache):
            cache = self._calls.step(ids, count, type(self._calls.new_cache())(), [count])[1]
        return cache

    def _chunk(self, start: int) -> Chunk:
        return Chunk(Sequence([0] * start + self._tokens), start, start + len(self._tokens))

    def _run(
        self, d: Decoder, chunk: Chunk, gain: float, cached: Cached, past: Past | None
    ) -> Trace:
        def louder(n: Norm) -> Norm:
            return replace(
                n, weight=n.weight * gain, bias=None if n.bias is None else n.bias * gain
            )

        def attend(index: int, projected: list[Tensor]) -> Tensor:
            a = d.layers[index].attention
            q, k, v = layers.rotated_heads(a, projected, layers.own_angles(d, a, angles))
            if past:
                k, v = past.before(cached[index][0], k, 0), past.before(cached[index][1], v, 0)
            else:
                cached[index] = k, v
            mask = layers.attention_mask(
                a, torch.arange(len(k) - len(q), len(k))[None], len(k), q.dtype
            )
            return layers.mix(a, q, k[None], v[None], mask)

        d = with_each(d, Norm, louder) if gain != 1 else d
        rows = slice(-1 if past else 0, None)  # a step asks for its last logits only
        tokens = torch.tensor(chunk.sequence.tokens[chunk.start : chunk.end])
        positions, angles = (
            torch.arange(chunk.start, chunk.end),
            torch.from_numpy(d.angles([chunk])),
        )
        return self._twin.record(
            lambda: layers.logits(d, layers.hidden_states(d, tokens, positions, attend)[rows]),
            gain,
        )


def _refined(decoder: Decoder, trials: list[_Trial], options: list[dict[str, Any]]) -> Decoder:
    """Each layer's attention takes the option that fits it best. Then every trial must pass."""

    def worst(d: Decoder) -> dict[str, tuple[float, str]]:
        found: dict[str, tuple[float, str]] = {}
        for trial in trials:
            for name, distance in trial.errors(d).items():
                found[name] = max(
                    found.get(name, (0, "")), (distance / trial.tolerance, trial.where)
                )
        return found

    if len(options) > 1:
        tried = [worst(with_each(decoder, Attention, partial(replace, **o))) for o in options]

        def fitted(a: Attention) -> Attention:
            misses = [found.get(f"the input of {a.out.name}", (0, ""))[0] for found in tried]
            return replace(a, **options[misses.index(min(misses))])

        decoder = with_each(decoder, Attention, fitted)
    for name, (excess, where) in worst(decoder).items():
        if excess > 1:
            raise UnsupportedError(f"it has no part that computes {name} {where}")
    return decoder
