"""Finding out, by trying, what a model's own forward can do and what memory it takes."""

import inspect
import itertools
import logging
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from worker.engine.batch import Chunk
from worker.engine.sequence import Sequence
from worker.errors import is_device_lost, summary
from worker.loading.introspection import original_context, setting
from worker.model.cache_tree import CacheParts, Path
from worker.model.hf_forward import PADDINGS, HfForward
from worker.quantization.linear.bnb import rows_apart
from worker.runners.capacity import Capacity, Footprint
from worker.runners.checks import Check, Checker, ProbePrompts
from worker.runners.generic.cache_layout import CacheLayout
from worker.runners.generic.dependence import Dependence, find_dependence
from worker.runners.generic.footprint import peaks
from worker.runners.generic.runner import SNAPSHOT_MARGIN, Capabilities, GenericRunner

log = logging.getLogger(__name__)

_CACHED, _BATCHED = "cached = own forward", "batched = own forward"
_CHUNKED, _REUSED = "chunked = own forward", "reused prefix = own forward"
_UNBOUNDED = Capacity(1 << 20, 2, 1 << 40, Footprint(1), 1 << 60)
_WINDOW_MASKS = {"create_sliding_window_causal_mask", "create_chunked_causal_mask"}
_ODD_LENGTH = 19  # no width of any model


def _shared_up_to(declared: int | None, dependence: Dependence) -> int | None:
    """Return the length past which a sequence runs as under `generate`, with nothing shared."""
    if dependence.hazard:
        return 1
    found = dependence.threshold
    if found is None or (declared is not None and found + 1 >= declared):
        return declared
    log.info("The model's code tests for a length, so sequences over %d tokens run alone", found)
    return found


class CapabilityProbe:
    def __init__(
        self, calls: HfForward, probes: ProbePrompts, checker: Checker, context: int
    ) -> None:
        self._calls = calls
        self._probes = probes
        self._checker = checker
        config = calls.model.config.get_text_config()
        window = setting(config, "sliding_window", "attention_chunk_size", default=0)
        self._slides = isinstance(window, int) and 0 < window < context
        dependence = find_dependence(calls, probes.prompt, context)
        self.can = Capabilities(
            original_context=_shared_up_to(original_context(config), dependence)
        )
        self._why = ""

        for positions, own_cache in itertools.product((False, True), repeat=2):
            calls.always_gives_positions = positions or calls.expects_positions
            if self._adopt(_CACHED, self._cached, needs_cache_object=own_cache):
                break
        else:
            calls.always_gives_positions = calls.expects_positions
            self.can = replace(self.can, cached=False)
        calls.learn_head(probes.prompt(3))
        if self.can.cached and dependence.hazard:
            checker.note(Check(_BATCHED, False, dependence.hazard))
            self._why = dependence.hazard
        elif self.can.cached:
            self._survey_cache(dependence.prefill_hazard)
        if not self.can.padding:
            slower = "one sequence per forward" if self.can.cached else "without a cache, slowly"
            log.warning("Serving %s (%s)", slower, self._why)

    def footprint(self) -> Footprint:
        can, odd = self.can, self._probes.prompt(_ODD_LENGTH - self._probes.frame)
        each = Footprint(0)
        if can.cached:
            short, long = (CacheParts.of(self._prefill([self._probes.prompt(n)])) for n in (1, 3))
            per_token = (long.nbytes - short.nbytes) // 2
            largest = max(
                (t.nbytes - short.tensors.get(at, t).nbytes) // 2 for at, t in long.tensors.items()
            )
            per_row = short.nbytes - per_token * len(self._probes.prompt(1))
            # A cache is copied tensor by tensor; and whole, where it cannot grow in place.
            each = Footprint(per_token, max(0, per_row), largest if can.in_place else per_token)
        try:
            per_new, per_pair = peaks(lambda: self._prefill([odd]), len(odd))
            working = self._decode_peak(odd) if can.cached else 0
        except Exception:  # such as kernels that torch's dispatcher does not see
            log.debug("The forward's memory cannot be measured", exc_info=True)
            return each
        return Footprint(
            each.per_token,
            each.per_row,
            max(each.per_cached_token, working),
            max(0, per_new - each.per_token),
            per_pair,
        )

    def _survey_cache(self, prefill_hazard: str | None) -> None:
        short, long = self._probes.prompt(1), self._probes.prompt(3)
        try:
            caches = [self._prefill(rows) for rows in ([short], [short, short], [long])]
            layout = CacheLayout(caches[0], caches[1], caches[2], (len(short), len(long)))
        except Exception as error:
            if is_device_lost(error):
                raise
            self._checker.note(Check(_BATCHED, False, summary(error)))
            self._why = f"{_BATCHED}: {summary(error)}"
        else:
            self.can = replace(self.can, layout=layout)
            self._survey_batching(grows=len(layout.state) < len(CacheParts.of(caches[0]).tensors))
        if prefill_hazard:
            self._checker.note(Check(_CHUNKED, False, prefill_hazard))
            return
        if self._slides_only_in_cache():
            self._checker.note(Check(_CHUNKED, False, "its cache has a window that its masks lack"))
            return
        self._adopt(_CHUNKED, self._chunked, chunked=True)
        whole = self.can.layout is not None and not self.can.layout.state and not self._slides
        self._adopt(_REUSED, self._reused, reuses=True, snapshots=not whole)

    def _slides_only_in_cache(self) -> bool:
        """Then the result depends on how the tokens arrive, at lengths that no probe reaches."""
        cache = self._prefill([self._probes.prompt(1)])
        if not self._slides or not any(getattr(cache, "is_sliding", ())):
            return False
        sources = {inspect.getmodule(module) for module in self._calls.model.modules()}
        return not any(_WINDOW_MASKS & vars(source).keys() for source in sources if source)

    def _survey_batching(self, grows: bool) -> None:
        def batched(can: Capabilities) -> Tensor:
            return self._probes.run(self._runner(can), together=True)

        for in_place in (True, False)[not grows :]:
            if any(self._adopt(_BATCHED, batched, in_place=in_place, padding=p) for p in PADDINGS):
                return
        self._adopt(_BATCHED, batched, padding=PADDINGS[0])  # the usual way is the one reported
        why, results = self._why, self._checker.results
        self._adopt(_CACHED, self._cached, in_place=grows)
        self._why, self._checker.results = why, results

    def _adopt(self, name: str, probe: Callable[[Capabilities], Tensor], **changes: object) -> bool:
        can = replace(self.can, **changes)  # type: ignore[arg-type]
        check = self._checker.verify(name, lambda: probe(can))
        if check.passed:
            self.can = can
        elif name in (_CACHED, _BATCHED):
            self._why = f"{name}: {check.detail}"
        return check.passed

    def _cached(self, can: Capabilities) -> Tensor:
        if self._prefill([self._probes.prompt(1)], can) is None:
            raise ValueError("the model returns no cache")
        return self._probes.run(self._runner(can))

    def _chunked(self, can: Capabilities) -> Tensor:
        logits = self._probes.run_in_chunks(self._runner(can))
        first = self._probes.prompt(3)
        self._require_causal(first)
        self._require_state_read(first)
        return logits

    def _reused(self, can: Capabilities) -> Tensor:
        runner, prompt = self._runner(can), self._probes.prompts[0]
        shared = len(prompt) - SNAPSHOT_MARGIN // 2
        self._require_causal([])
        other = [token for token in self._probes.text if token != prompt[shared]]
        earlier = Sequence(prompt[:shared] + other[:SNAPSHOT_MARGIN])
        earlier.prompt_length = len(earlier.tokens)
        runner.run([Chunk(earlier, 0, len(earlier.tokens))], lambda *_: None)
        runner.forget(earlier)
        first = self._probes.run(runner, start=shared)
        if not torch.allclose(self._probes.run(runner, start=shared), first, 1e-3, 1e-3):
            raise ValueError("using a kept cache changes it")
        return first

    # A narrow type's tolerance could hide the next two faults, so they are looked for exactly.

    def _require_causal(self, before: list[int]) -> None:
        """Code that expects one token after a cache may mask nothing."""
        start = self._probes.text[3:5] if before else self._probes.prompts[0][:2]
        ends = list(dict.fromkeys(self._probes.text))[:2]
        with rows_apart(self._calls.model):
            a, b = (self._continue(before, [*start, end]) for end in ends)
        change = (a - b).nan_to_num().norm(dim=-1)
        if change[:-1].max() > 1e-3 * change[-1]:
            raise ValueError("a token changes the logits before it")

    def _require_state_read(self, before: list[int]) -> None:
        """Some recurrent layers start afresh when they get more than one token."""
        layout, tensors = self.can.layout, CacheParts.of(self._prefill([before])).tensors
        paths = layout.state if layout else list(tensors)
        kinds = {
            (tensors[at].shape, tuple(p for p in at if isinstance(p, str))): at for at in paths
        }
        for path in kinds.values():
            if tensors[path].is_floating_point():
                one, two = (self._continue(before, self._probes.text[:n], path) for n in (1, 2))
                if one.isnan().any() and not two.isnan().any():
                    raise ValueError("the model drops its state when it gets several tokens")

    def _continue(self, before: list[int], new: list[int], spoilt: Path | None = None) -> Tensor:
        cache = self._prefill([before]) if before else self._empty_cache(self.can)
        if spoilt is not None:
            cache = CacheParts.of(cache).joined(
                lambda at, leaf: leaf * torch.nan if at == spoilt else leaf
            )
        ids = torch.tensor([before + new], device=self._calls.device)
        return torch.cat(list(self._calls.step_with_all_logits(ids, len(new), cache)[0]))

    def _decode_peak(self, prompt: list[int]) -> int:
        """With padding if it can, since a mask may make attention repeat its keys."""
        runner = self._runner(self.can)
        rows = [
            Sequence(self._probes.prompt(len(prompt) - self._probes.frame - 2)),
            Sequence(self._probes.prompt(2)),
        ][: 1 + bool(self.can.padding)]

        def step() -> None:
            runner.run([Chunk(s, s.computed, len(s.tokens)) for s in rows], lambda *_: None)
            for row in rows:
                row.computed = len(row.tokens)
                row.tokens.append(self._probes.text[0])

        step()
        step()
        return peaks(step, len(prompt))[0] // len(rows)

    def _prefill(self, rows: list[list[int]], can: Capabilities | None = None) -> object:
        ids = torch.tensor(rows, device=self._calls.device)
        cache = self._empty_cache(can or self.can)
        return self._calls.step(ids, ids.shape[1], cache, [ids.shape[1]] * len(rows))[1]

    def _empty_cache(self, can: Capabilities) -> object:
        return self._calls.new_cache() if can.needs_cache_object else None

    def _runner(self, can: Capabilities) -> GenericRunner:
        return GenericRunner(self._calls, can, _UNBOUNDED)
