"""This module applies penalties, logit biases and grammar masks to a batch of logits on a GPU.

Penalties and biases touch few tokens, so each kind is uploaded for all rows together, as a list of
indices into the flattened logits and a list of values.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from worker.kernels.transfer import upload
from worker.sampling.metadata import SamplingMetadata
from worker.sampling.params import FloatArray, IdArray, TokenMask

# A row's index maps to some token ids and a value for each.
_SparseRows = dict[int, tuple[IdArray, FloatArray]]

_BITS_PER_MASK_WORD = 32


def apply_penalties_and_masks(raw_logits: Tensor, metadata: list[SamplingMetadata]) -> Tensor:
    """Return a copy of the logits with each row's penalties, biases and mask applied.

    If no row has any, the result is `raw_logits` itself.
    """
    if not any(
        row.repetition_penalty or row.logit_offsets or row.mask is not None for row in metadata
    ):
        return raw_logits
    logits = raw_logits.clone()
    _apply_repetition_penalties(logits, metadata)
    _add_biases(logits, metadata)
    _apply_masks(logits, metadata)
    return logits


def _apply_repetition_penalties(logits: Tensor, metadata: list[SamplingMetadata]) -> None:
    penalties_by_row: _SparseRows = {}
    for row, row_metadata in enumerate(metadata):
        if row_metadata.repetition_penalty:
            token_ids, penalty = row_metadata.repetition_penalty
            penalties_by_row[row] = (token_ids, np.full(len(token_ids), penalty, np.float32))
    if not penalties_by_row:
        return
    indices, penalties = _upload_sparse(penalties_by_row, logits)
    flat_logits = logits.view(-1)
    seen_logits = flat_logits[indices]
    flat_logits[indices] = torch.where(
        seen_logits < 0, seen_logits * penalties, seen_logits / penalties
    )


def _add_biases(logits: Tensor, metadata: list[SamplingMetadata]) -> None:
    # A row's sets of biases are added one after another, so that sums round as they do on the CPU.
    num_rounds = max(len(row_metadata.logit_offsets) for row_metadata in metadata)
    for round_index in range(num_rounds):
        biases_by_row: _SparseRows = {}
        for row, row_metadata in enumerate(metadata):
            if round_index < len(row_metadata.logit_offsets):
                biases_by_row[row] = row_metadata.logit_offsets[round_index]
        indices, biases = _upload_sparse(biases_by_row, logits)
        logits.view(-1).index_add_(0, indices, biases)


def _apply_masks(logits: Tensor, metadata: list[SamplingMetadata]) -> None:
    masked_rows = []
    masks: list[TokenMask] = []
    for row, row_metadata in enumerate(metadata):
        if row_metadata.mask is not None:
            masked_rows.append(row)
            masks.append(row_metadata.mask)
    if not masks:
        return
    rows, words = upload([np.array(masked_rows), np.stack(masks)], logits.device)
    shifts = torch.arange(_BITS_PER_MASK_WORD, dtype=torch.int32, device=logits.device)
    bits = ((words[..., None] >> shifts) & 1).flatten(1)
    # This cuts the bits or pads them with zeros, so a token that the mask lacks is not allowed.
    allowed = functional.pad(bits, (0, logits.shape[1] - bits.shape[1]))
    logits[rows] = logits[rows].masked_fill(allowed == 0, -torch.inf)


def _upload_sparse(sparse_rows: _SparseRows, logits: Tensor) -> list[Tensor]:
    """Return two tensors on the logits' device: indices into the flattened logits, and values."""
    vocab_size = logits.shape[1]
    indices = []
    values = []
    for row, (token_ids, row_values) in sparse_rows.items():
        indices.append(row * vocab_size + token_ids)
        values.append(row_values)
    return upload([np.concatenate(indices), np.concatenate(values)], logits.device)
