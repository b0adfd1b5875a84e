"""This module reads an image's features from what the wrapper gives to its language model."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from worker.sampling.params import FloatArray
from worker.sequence import ImageFeatures, IntArray

_NUM_ROPE_AXES = 3  # M-RoPE has an axis for time, one for height and one for width.


def read_features(
    digest: bytes, arguments: dict[str, Any], rows: Tensor, language_model: Any
) -> ImageFeatures:
    """`arguments` are the language model's, for a prompt whose image tokens lie in `rows`."""
    first, last = int(rows[0]), int(rows[-1])
    masks = arguments.get("attention_mask")
    if not isinstance(masks, dict):
        masks = {"full_attention": masks, "sliding_attention": masks}
    features = ImageFeatures(
        digest,
        embeds=_to_numpy(arguments["inputs_embeds"][0, rows]),
        layer_addends=tuple(map(_to_numpy, arguments.get("deepstack_visual_embeds") or ())),
        rope_positions=_rope_positions(arguments.get("position_ids"), rows, language_model),
        bidirectional_in_full_layers=_sees_ahead(masks.get("full_attention"), first, last),
        bidirectional_in_window_layers=_sees_ahead(masks.get("sliding_attention"), first, last),
    )
    is_one_run = last - first + 1 == len(rows)
    if not is_one_run and (features.is_bidirectional or features.rope_positions is not None):
        raise ValueError("has text between its tokens, which this model's attention does not allow")
    return features


def _to_numpy(values: Tensor) -> FloatArray:
    array: FloatArray = values.float().cpu().numpy()
    return array


def _sees_ahead(mask: Tensor | None, query: int, key: int) -> bool:
    if mask is None or mask.dim() != 4 or key == query:
        return False
    entry = mask[0, 0, query, key]
    return bool(entry if mask.dtype == torch.bool else entry == 0)


def _rope_positions(
    position_ids: Tensor | None, rows: Tensor, language_model: Any
) -> IntArray | None:
    if position_ids is None or position_ids.dim() != 3:
        return None
    by_axis = position_ids[-_NUM_ROPE_AXES:, 0, rows].cpu().numpy().astype(np.int64)
    axis_of_pair = _axis_of_each_pair(language_model, position_ids.device)
    positions: IntArray = (by_axis - by_axis[:, 0].min())[axis_of_pair].T
    return positions


def _axis_of_each_pair(language_model: Any, device: torch.device) -> IntArray:
    """Ask the model's rotary embedding, with one token that is off the origin along each axis."""
    unit_positions = torch.eye(_NUM_ROPE_AXES, dtype=torch.long, device=device)[:, None]
    _, sines = language_model.rotary_emb(torch.zeros(1, device=device), unit_positions)
    axes: IntArray = sines[0, :, : sines.shape[-1] // 2].abs().argmax(0).cpu().numpy()
    return axes
