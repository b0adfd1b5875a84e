"""Drawing tokens on a GPU: what sampling/cpu.py computes, for all rows at once.

Which operations run is decided on the host, so they are queued while the forward still runs. The
host then waits once, for a few numbers a row.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from streaming import TokenScore
from worker.errors import TokenwellError, is_out_of_memory
from worker.kernels.transfer import Array, upload, upload_ints
from worker.sampling.cpu import CpuLogits
from worker.sampling.metadata import (
    IMPOSSIBLE,
    Logits,
    Resample,
    SamplerOutput,
    SamplingMetadata,
    TokenParams,
    not_finite,
    nothing_allowed,
    settle,
)
from worker.sampling.params import FloatArray, Ids

_BLOCK = 256


@dataclass(frozen=True)
class UploadedParams:
    """Those that travelled with a step's inputs, in the hope that they are the ones asked for."""

    values: list[TokenParams]
    tensor: Tensor


LogitsFactory = Callable[[Tensor, UploadedParams | None], Logits]


def on_cpu(logits: Tensor, _: UploadedParams | None) -> Logits:
    return CpuLogits(logits.cpu().numpy())


def params_array(dials: list[TokenParams]) -> Array:
    return np.array(dials, np.float64).reshape(-1, len(TokenParams._fields))


class GpuLogits:
    def __init__(self, logits: Tensor, sent: UploadedParams | None = None) -> None:
        self._logits, self._sent = logits, sent

    def numpy(self) -> FloatArray:
        logits: FloatArray = self._logits.cpu().numpy()
        return logits

    @torch.inference_mode()
    def draw(
        self, rows: list[int], draws: list[SamplingMetadata]
    ) -> list[SamplerOutput | TokenwellError]:
        # A draw that may be repeated gets a row for each attempt, so the host still waits once.
        attempts = [draw.attempts() for draw in draws]
        sources = [row for row, own in zip(rows, attempts, strict=True) for _ in own]
        plain = list(chain.from_iterable(attempts))
        try:
            table = self._table(sources, plain).tolist() if rows else []
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            return CpuLogits(self.numpy().copy()).draw(rows, draws)
        lines = iter(table)
        outcomes = []
        for draw, own in zip(draws, attempts, strict=True):
            results = [_read(next(lines), attempt) for attempt in own]
            outcomes.append(settle(draw, iter(results)))
        return outcomes

    def _table(self, rows: list[int], draws: list[SamplingMetadata]) -> Tensor:
        """For each row: its largest logit before and after the changes, the token, and scores."""
        raw, dials = self._logits, [draw.dials for draw in draws]
        if rows != list(range(len(raw))):
            raw = raw[upload_ints(rows, raw.device)]
        logits = _changed(raw, [draw.within(raw.shape[1]) for draw in draws])
        top, tokens = logits.max(1)
        if any(d.temperature for d in dials):
            if self._sent and self._sent.values[: len(dials)] == dials:
                there = self._sent.tensor[: len(dials)]
            else:
                [there] = upload([params_array(dials)], raw.device)
            tokens = _sample(logits - top[:, None], tokens, there, any(map(_sorts, dials)))
        columns = [top if logits is raw else raw.amax(1), top, tokens]
        if asked := [d.alternatives for d in draws if d.alternatives is not None]:
            logprobs = raw.log_softmax(1)
            best = logprobs.topk(min(max(asked), raw.shape[1]))
            columns += [logprobs.gather(1, tokens[:, None]), best.indices, best.values]
        return torch.column_stack([column.double() for column in columns])


def _read(numbers: list[float], draw: SamplingMetadata) -> SamplerOutput | TokenwellError:
    raw_top, top, token, *scores = numbers
    if not np.isfinite(raw_top):
        return not_finite()
    if top == -np.inf:
        return nothing_allowed()
    if draw.alternatives is None:
        return SamplerOutput(int(token))
    own, count = max(scores[0], IMPOSSIBLE), len(scores) // 2
    pairs = zip(scores[1:][: min(count, draw.alternatives)], scores[1 + count :], strict=False)
    alternatives = tuple((int(i), logprob) for i, logprob in pairs if logprob > -np.inf)
    return SamplerOutput(int(token), TokenScore(int(token), own, alternatives))


def _changed(raw: Tensor, draws: list[SamplingMetadata]) -> Tensor:
    """A copy, if any draw asks for a change."""
    masked = {row: d.mask for row, d in enumerate(draws) if d.mask is not None}
    if not masked and not any(d.repeated or d.added for d in draws):
        return raw
    logits, device, width = raw.clone(), raw.device, raw.shape[1]
    flat = logits.view(-1)

    def sparse(parts: dict[int, tuple[Ids, FloatArray]]) -> list[Tensor]:
        places = [row * width + ids for row, (ids, _) in parts.items()]
        values = [values for _, values in parts.values()]
        return upload([np.concatenate(places), np.concatenate(values)], device)

    repeated = {row: d.repeated for row, d in enumerate(draws) if d.repeated}
    if repeated:
        places, penalties = sparse(
            {row: (ids, np.full(len(ids), p, np.float32)) for row, (ids, p) in repeated.items()}
        )
        values = flat[places]
        flat[places] = torch.where(values < 0, values * penalties, values / penalties)
    for turn in range(max(len(d.added) for d in draws)):  # in turn, so sums round as on the host
        parts = {row: d.added[turn] for row, d in enumerate(draws) if turn < len(d.added)}
        flat.index_add_(0, *sparse(parts))
    if masked:
        rows, words = upload([np.array(list(masked)), np.stack(list(masked.values()))], device)
        bits = words[..., None] >> torch.arange(32, dtype=torch.int32, device=device) & 1
        allowed = functional.pad(bits.flatten(1), (0, width - bits[0].numel()))
        logits[rows] = logits[rows].masked_fill(allowed == 0, -torch.inf)
    return logits


def _sorts(dials: TokenParams) -> bool:
    return bool(dials.temperature and (dials.top_k or dials.top_p < 1))


def _sample(shifted: Tensor, best: Tensor, dials: Tensor, sorts: bool) -> Tensor:
    """Tokens lie in the order that the host gives them, so a random number picks the same one."""
    temperature, top_k, top_p, min_p, uniform = dials[:, :, None].unbind(1)
    width, order = shifted.shape[1], None
    if sorts:
        ranks = torch.arange(width, device=shifted.device)
        limited = (top_k > 0) & (top_k < width)
        order = shifted.argsort(dim=1, descending=True, stable=True)
        order = torch.where(limited | (top_p < 1), order, ranks)
        shifted = shifted.gather(1, order).masked_fill_(
            limited & (ranks >= top_k.long()), -torch.inf
        )
    weights = (shifted / temperature.float()).exp_()
    if sorts:
        last = _reaching(weights, top_p, beyond=False)
        weights.masked_fill_((ranks > last) & (top_p < 1), 0)
    weights.masked_fill_(weights < min_p.float(), 0)
    index = _reaching(weights, uniform, beyond=True)
    # A greedy row has divided by zero. For others, a weight of 0 would be a slip of rounding.
    drawn = (temperature > 0) & (weights.gather(1, index) > 0)
    tokens = index if order is None else order.gather(1, index)
    return torch.where(drawn, tokens, best[:, None])[:, 0]


def _reaching(weights: Tensor, share: Tensor, beyond: bool) -> Tensor:
    """Where each row's running sum reaches a share of its total, or passes it.

    By blocks first, because torch gives each row of a running sum to one core of the GPU.
    """
    count, width = weights.shape
    blocks = functional.pad(weights, (0, -width % _BLOCK)).view(count, -1, _BLOCK)
    sums = blocks.sum(2, dtype=torch.float64)
    ends = sums.cumsum(1)
    target, short = share * ends[:, -1:], torch.le if beyond else torch.lt
    block = short(ends, target).sum(1, keepdim=True).clamp_(max=ends.shape[1] - 1)
    within = blocks.gather(1, block[..., None].expand(-1, 1, _BLOCK))[:, 0].double().cumsum(1)
    rest = target - (ends - sums).gather(1, block)
    return (block * _BLOCK + short(within, rest).sum(1, keepdim=True)).clamp_(max=width - 1)


def compare_with_cpu(device: torch.device, vocabulary: int) -> str:
    """Raises unless both samplers pick the same tokens, with every kind of field."""
    random = np.random.default_rng(0)
    ids = random.permutation(vocabulary)[: vocabulary // 3]
    mask = random.integers(-(1 << 31), 1 << 31, -(-vocabulary // 32), np.int32)
    plain = [TokenParams(), TokenParams(0.8, 0, 1, 0, 0.3), TokenParams(1.3, 0, 1, 0.05, 0.7)]
    sorting = [
        TokenParams(0.7, 5, 1, 0, 0.9),
        TokenParams(1, 0, 0.6, 0, 0.5),
        TokenParams(2, 40, 0.9, 0.02, 0.6),
    ]
    added = ((ids, random.standard_normal(len(ids), np.float32)),)
    for draws in (
        [SamplingMetadata(dials) for dials in plain],
        [SamplingMetadata(dials, (ids, 1.5), added, mask, 2) for dials in plain + sorting],
        [
            SamplingMetadata(dials, mask=mask, redraw=Resample(~mask, 0.4))
            for dials in plain + sorting
        ],
    ):
        logits, rows = 5 * random.standard_normal((len(draws), vocabulary), np.float32), len(draws)
        actual = GpuLogits(upload([logits], device)[0]).draw(list(range(rows)), draws)
        for ours, theirs in zip(
            actual, CpuLogits(logits).draw(list(range(rows)), draws), strict=True
        ):
            if not np.allclose(_numbers(ours), _numbers(theirs), rtol=0, atol=1e-3):
                raise ValueError(f"it drew {ours}, where the host draws {theirs}")
    return "the same tokens and scores, with every kind of field"


def _numbers(drawn: SamplerOutput | TokenwellError) -> list[float]:
    if isinstance(drawn, TokenwellError):
        raise drawn
    score = drawn.score
    return [drawn.token, drawn.redrawn, *([score.logprob, *sum(score.top, ())] if score else [])]
