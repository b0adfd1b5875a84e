"""This module samples tokens on a GPU. It computes what cpu.py does, for all rows at once.

The host decides which operations run without reading any result, so they are queued while the
forward pass is still running. The host then waits only once, for a few numbers per row.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from streaming import TokenScore
from worker.errors import TokenwellError, is_out_of_memory
from worker.kernels.transfer import Array, upload, upload_ints
from worker.sampling.cpu import CpuLogits
from worker.sampling.gpu_penalties import apply_penalties_and_masks
from worker.sampling.metadata import (
    MIN_LOGPROB,
    Logits,
    Resample,
    SamplerOutput,
    SamplingMetadata,
    TokenParams,
    no_token_allowed_error,
    non_finite_logits_error,
    resolve_attempts,
)
from worker.sampling.params import FloatArray

# The cumulative distribution is computed over blocks of this many tokens, and then within one.
_CDF_BLOCK_SIZE = 256
# The start-up check lets log-probabilities differ from the CPU's by this much.
_LOGPROB_TOLERANCE = 1e-3


@dataclass(frozen=True)
class UploadedParams:
    """These sampling parameters were uploaded together with a step's inputs, to save a transfer.

    They are used only if they turn out to be the ones that the step is sampled with.
    """

    values: list[TokenParams]
    tensor: Tensor


# A runner uses a factory to wrap a step's logits for the sampler that was chosen at start-up.
LogitsFactory = Callable[[Tensor, UploadedParams | None], Logits]


def make_cpu_logits(logits: Tensor, _: UploadedParams | None) -> Logits:
    """Wrap logits for sampling on the CPU. This is the `LogitsFactory` to use without CUDA."""
    return CpuLogits(logits.cpu().numpy())


def params_to_array(params: list[TokenParams]) -> Array:
    """Return the parameters as an array to upload, with a column for each of their fields."""
    return np.array(params, np.float64).reshape(-1, len(TokenParams._fields))


class GpuLogits:
    """This class holds the logits of one step on their device, as [rows, vocab_size]."""

    def __init__(self, logits: Tensor, uploaded_params: UploadedParams | None = None) -> None:
        self._logits = logits
        self._uploaded_params = uploaded_params

    def numpy(self) -> FloatArray:
        logits: FloatArray = self._logits.cpu().numpy()
        return logits

    @torch.inference_mode()
    def sample(
        self, rows: list[int], metadata: list[SamplingMetadata]
    ) -> list[SamplerOutput | TokenwellError]:
        """Sample a token from each of these rows. If GPU memory runs out, the CPU does it."""
        if not rows:
            return []
        # A row that may be resampled is sampled once for each attempt, whether or not the second
        # is needed, so that the host still waits only once.
        attempts_by_row = [row_metadata.attempts() for row_metadata in metadata]
        attempt_rows: list[int] = []
        all_attempts: list[SamplingMetadata] = []
        for row, attempts in zip(rows, attempts_by_row, strict=True):
            attempt_rows.extend([row] * len(attempts))
            all_attempts.extend(attempts)

        try:
            results = iter(self._sample_on_device(attempt_rows, all_attempts).tolist())
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            return CpuLogits(self.numpy().copy()).sample(rows, metadata)

        outputs = []
        for row_metadata, attempts in zip(metadata, attempts_by_row, strict=True):
            attempt_outputs = [_parse_result(next(results), attempt) for attempt in attempts]
            outputs.append(resolve_attempts(row_metadata, iter(attempt_outputs)))
        return outputs

    def _sample_on_device(self, rows: list[int], metadata: list[SamplingMetadata]) -> Tensor:
        """Sample the rows, and return all that the host needs in one float64 tensor.

        Its columns are the largest raw logit, the largest logit after penalties and masks, and the
        token id. If any row wants log-probabilities, the token's log-probability follows, then the
        ids of the likeliest tokens, and then their log-probabilities.
        """
        raw_logits = self._logits
        if rows != list(range(len(raw_logits))):
            raw_logits = raw_logits[upload_ints(rows, raw_logits.device)]
        vocab_size = raw_logits.shape[1]
        logits = apply_penalties_and_masks(
            raw_logits, [row.clipped_to_vocab(vocab_size) for row in metadata]
        )

        max_logits, token_ids = logits.max(1)
        params = [row.params for row in metadata]
        if any(row.temperature for row in params):
            params_tensor = self._params_on_device(params)
            needs_sort = any(map(_needs_sort, params))
            token_ids = _sample(logits - max_logits[:, None], token_ids, params_tensor, needs_sort)

        max_raw_logits = max_logits if logits is raw_logits else raw_logits.amax(1)
        columns = [max_raw_logits, max_logits, token_ids]
        top_counts = [row.num_top_logprobs for row in metadata if row.num_top_logprobs is not None]
        if top_counts:
            logprobs = raw_logits.log_softmax(1)
            top = logprobs.topk(min(max(top_counts), vocab_size))
            columns += [logprobs.gather(1, token_ids[:, None]), top.indices, top.values]
        return torch.column_stack([column.double() for column in columns])

    def _params_on_device(self, params: list[TokenParams]) -> Tensor:
        uploaded = self._uploaded_params
        if uploaded and uploaded.values[: len(params)] == params:
            return uploaded.tensor[: len(params)]
        [tensor] = upload([params_to_array(params)], self._logits.device)
        return tensor


def _parse_result(
    result: list[float], metadata: SamplingMetadata
) -> SamplerOutput | TokenwellError:
    """Turn one row of the tensor from `_sample_on_device` into a sampler output or an error."""
    max_raw_logit, max_logit, token_column, *logprob_columns = result
    if not math.isfinite(max_raw_logit):
        return non_finite_logits_error()
    if max_logit == -math.inf:
        return no_token_allowed_error()
    token_id = int(token_column)
    if metadata.num_top_logprobs is None:
        return SamplerOutput(token_id)

    token_logprob, *top_columns = logprob_columns
    num_computed = len(top_columns) // 2  # This is the most that any row of the batch asked for.
    top_logprobs = []
    for rank in range(min(num_computed, metadata.num_top_logprobs)):
        logprob = top_columns[num_computed + rank]
        if logprob > -math.inf:
            top_logprobs.append((int(top_columns[rank]), logprob))
    score = TokenScore(token_id, max(token_logprob, MIN_LOGPROB), tuple(top_logprobs))
    return SamplerOutput(token_id, score)


def _needs_sort(params: TokenParams) -> bool:
    return bool(params.temperature and (params.top_k or params.top_p < 1))


def _sample(shifted_logits: Tensor, greedy_ids: Tensor, params: Tensor, needs_sort: bool) -> Tensor:
    """Apply top-k, temperature, top-p and min-p, and return the token id that each row picks.

    The logits must be shifted so that each row's largest is 0. A row's tokens are put in the order
    that cpu.py gives them, so that the same random number picks the same token: by probability
    with top-k or top-p, and otherwise by id.
    """
    temperature, top_k, top_p, min_p, uniform = params[:, :, None].unbind(1)
    vocab_size = shifted_logits.shape[1]

    token_order = None
    if needs_sort:
        ranks = torch.arange(vocab_size, device=shifted_logits.device)
        uses_top_k = (top_k > 0) & (top_k < vocab_size)
        uses_top_p = top_p < 1
        token_order = shifted_logits.argsort(dim=1, descending=True, stable=True)
        token_order = torch.where(uses_top_k | uses_top_p, token_order, ranks)
        shifted_logits = shifted_logits.gather(1, token_order)
        shifted_logits.masked_fill_(uses_top_k & (ranks >= top_k.long()), -torch.inf)

    # A weight is an unnormalized probability, scaled so that the likeliest token weighs 1.
    weights = (shifted_logits / temperature.float()).exp_()
    if needs_sort:
        last_in_nucleus = _search_cdf(weights, top_p, must_exceed=False)
        weights.masked_fill_((ranks > last_in_nucleus) & uses_top_p, 0)
    weights.masked_fill_(weights < min_p.float(), 0)

    indices = _search_cdf(weights, uniform, must_exceed=True)
    sampled_ids = indices if token_order is None else token_order.gather(1, indices)
    # A greedy row has divided by zero, so its result means nothing. In any other row, a token of
    # weight 0 can only have been picked by a rounding error. Both get the likeliest token.
    is_valid = (temperature > 0) & (weights.gather(1, indices) > 0)
    return torch.where(is_valid, sampled_ids, greedy_ids[:, None])[:, 0]


def _search_cdf(weights: Tensor, fraction: Tensor, *, must_exceed: bool) -> Tensor:
    """Return the index at which each row's running sum reaches or exceeds a fraction of its total.

    torch gives each row of a running sum to one core of the GPU, so this finds the right block
    first. Counting the sums that fall short of a target gives the index of the first that does not.
    """
    num_rows, vocab_size = weights.shape
    falls_short = torch.le if must_exceed else torch.lt

    padding = -vocab_size % _CDF_BLOCK_SIZE
    blocks = functional.pad(weights, (0, padding)).view(num_rows, -1, _CDF_BLOCK_SIZE)
    block_sums = blocks.sum(2, dtype=torch.float64)
    block_cdf = block_sums.cumsum(1)
    target = fraction * block_cdf[:, -1:]
    block = falls_short(block_cdf, target).sum(1, keepdim=True).clamp_(max=blocks.shape[1] - 1)

    block_weights = blocks.gather(1, block[..., None].expand(-1, 1, _CDF_BLOCK_SIZE))[:, 0]
    cdf_in_block = block_weights.double().cumsum(1)
    target_in_block = target - (block_cdf - block_sums).gather(1, block)
    index_in_block = falls_short(cdf_in_block, target_in_block).sum(1, keepdim=True)
    return (block * _CDF_BLOCK_SIZE + index_in_block).clamp_(max=vocab_size - 1)


def compare_with_cpu(device: torch.device, vocab_size: int) -> str:
    """Check at start-up that the GPU and CPU samplers agree, and return a line for the report.

    Raise an exception if they pick different tokens or give different log-probabilities.
    """
    generator = np.random.default_rng(0)
    for metadata in _example_batches(generator, vocab_size):
        rows = list(range(len(metadata)))
        logits = 5 * generator.standard_normal((len(rows), vocab_size), np.float32)
        [device_logits] = upload([logits], device)
        gpu_outputs = GpuLogits(device_logits).sample(rows, metadata)
        cpu_outputs = CpuLogits(logits).sample(rows, metadata)
        for actual, expected in zip(gpu_outputs, cpu_outputs, strict=True):
            if not np.allclose(
                _as_numbers(actual), _as_numbers(expected), rtol=0, atol=_LOGPROB_TOLERANCE
            ):
                raise ValueError(f"it drew {actual}, where the host draws {expected}")
    return "the same tokens and scores, with every kind of field"


def _example_batches(
    generator: np.random.Generator, vocab_size: int
) -> list[list[SamplingMetadata]]:
    """Return three batches that together use every feature of the sampler."""
    token_ids = generator.permutation(vocab_size)[: vocab_size // 3]
    mask = generator.integers(-(1 << 31), 1 << 31, math.ceil(vocab_size / 32), np.int32)
    biases = generator.standard_normal(len(token_ids), np.float32)
    params_without_sort = [
        TokenParams(),
        TokenParams(temperature=0.8, uniform=0.3),
        TokenParams(temperature=1.3, min_p=0.05, uniform=0.7),
    ]
    params_with_sort = [
        TokenParams(temperature=0.7, top_k=5, uniform=0.9),
        TokenParams(temperature=1, top_p=0.6, uniform=0.5),
        TokenParams(temperature=2, top_k=40, top_p=0.9, min_p=0.02, uniform=0.6),
    ]

    plain_batch = [SamplingMetadata(params) for params in params_without_sort]
    penalized_batch = []
    resampled_batch = []
    for params in params_without_sort + params_with_sort:
        penalized_batch.append(
            SamplingMetadata(
                params,
                repetition_penalty=(token_ids, 1.5),
                logit_offsets=((token_ids, biases),),
                mask=mask,
                num_top_logprobs=2,
            )
        )
        resampled_batch.append(SamplingMetadata(params, mask=mask, resample=Resample(~mask, 0.4)))
    return [plain_batch, penalized_batch, resampled_batch]


def _as_numbers(output: SamplerOutput | TokenwellError) -> list[float]:
    """Flatten a sampler output into numbers to compare, or raise it if it is an error."""
    if isinstance(output, TokenwellError):
        raise output
    numbers: list[float] = [output.token_id, output.was_resampled]
    if output.score:
        numbers.append(output.score.logprob)
        for token_id, logprob in output.score.top:
            numbers += [token_id, logprob]
    return numbers
