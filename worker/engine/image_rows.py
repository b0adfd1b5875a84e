"""This module finds what the images of a prompt mean for the rows of one chunk."""

from typing import NamedTuple

import numpy as np

from worker.sampling.params import FloatArray
from worker.sequence import IntArray, PlacedImage


class ImageRows(NamedTuple):
    """A batch's image rows take their embeddings from images, and not from their token ids."""

    rows: IntArray
    embeds: FloatArray
    layer_addends: tuple[FloatArray, ...]

    @classmethod
    def join(cls, parts: list["ImageRows"]) -> "ImageRows":
        rows, embeds, addends = zip(*parts, strict=True)
        by_layer = tuple(np.concatenate(layer) for layer in zip(*addends, strict=True))
        return cls(np.concatenate(rows), np.concatenate(embeds), by_layer)


def rows_of_image(image: PlacedImage, start: int, end: int, first_row: int) -> ImageRows | None:
    """Return an image's part of the chunk [start, end), which is at `first_row` of its batch."""
    inside = slice(*np.searchsorted(image.positions, (start, end)))
    if inside.start == inside.stop:
        return None
    features = image.features
    addends = tuple(addend[inside] for addend in features.layer_addends)
    return ImageRows(image.positions[inside] - start + first_row, features.embeds[inside], addends)


def rope_positions(images: tuple[PlacedImage, ...], start: int, end: int) -> IntArray | None:
    """Return M-RoPE's positions of a chunk as [tokens, pairs], or None for plain positions."""
    first_positions = images[0].features.rope_positions if images else None
    if first_positions is None:
        return None
    indices = np.arange(start, end)
    positions = np.repeat(indices[:, None], first_positions.shape[1], 1)
    num_saved = 0  # The images so far have taken this many positions fewer than tokens.
    for image in images:
        own_positions = image.features.rope_positions
        assert own_positions is not None
        is_inside = (indices >= image.start) & (indices < image.end)
        positions[is_inside] = own_positions[indices[is_inside] - image.start]
        positions[is_inside] += image.start - num_saved
        num_saved += len(own_positions) - (int(own_positions[-1].max()) + 1)
        is_after = indices >= image.end
        positions[is_after] = indices[is_after, None] - num_saved
    return positions


def last_visible_keys(images: tuple[PlacedImage, ...], start: int, end: int) -> IntArray:
    """Return the last key that each token of a chunk sees, in full and then in window layers."""
    indices = np.arange(start, end)
    last_keys = np.stack([indices, indices])
    for image in images:
        is_inside = (indices >= image.start) & (indices < image.end)
        if image.features.bidirectional_in_full_layers:
            last_keys[0, is_inside] = image.end - 1
        if image.features.bidirectional_in_window_layers:
            last_keys[1, is_inside] = image.end - 1
    # The scheduler never ends a chunk within such an image, and no kernel may read beyond it.
    if last_keys.max() >= end:
        raise ValueError("a chunk ends within a bidirectional image")
    return last_keys
