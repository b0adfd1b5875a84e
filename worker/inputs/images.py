"""This module makes the prompt of a conversation that has images."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from worker.errors import ContextLengthError, RequestError
from worker.inputs.renderer import ChatRenderer, ImageFormat, MissingImageError
from worker.options import format_size
from worker.request_types.limits import RequestLimits
from worker.request_types.messages import Conversation
from worker.sequence import ImageFeatures, PlacedImage

MAX_FEATURE_BYTES = 3 << 30  # The encoded images of one request may take this much.


class EncodedImage(NamedTuple):
    """This is one image as a prompt needs it."""

    text: str  # This replaces the image's placeholder. It has an image token for each feature.
    num_tokens: int  # The text has so many tokens in all.
    features: ImageFeatures | None  # They are left out if only the tokens were asked for.


class ImageEncoder(Protocol):
    """`worker.vision` implements this."""

    format: ImageFormat
    max_images: int
    image_token_id: int
    lookup_token_id: int  # The decoder gets this id in place of the image token's.

    def encode(
        self, url: str, salt: bytes, limits: RequestLimits, *, room: int, runs_tower: bool
    ) -> EncodedImage:
        """Raise ValueError for a bad image. One of more than `room` tokens gets no features."""


class ImagePromptBuilder:
    """The builder takes one image at a time, so only one is ever held as pixels."""

    def __init__(
        self,
        renderer: ChatRenderer,
        encoder: ImageEncoder,
        max_model_len: int,
        limits: RequestLimits,
    ) -> None:
        self._renderer = renderer
        self._encoder = encoder
        self._max_model_len = max_model_len
        self._limits = limits

    def build(
        self, conversation: Conversation, salt: bytes, *, runs_tower: bool
    ) -> tuple[list[int], tuple[PlacedImage, ...]]:
        """Return the prompt's ids and its images. Without `runs_tower`, only the ids are wanted."""
        encoder = self._encoder
        field = conversation.messages_field
        # An agent cannot take a tool's result out of its history. So an image there that cannot be
        # used becomes a note, where any other is an error.
        excess = max(0, len(conversation.image_urls) - encoder.max_images)
        oldest = conversation.tool_image_indices[:excess]
        conversation = conversation.without_images(dict.fromkeys(oldest, _note("is too old")))
        if len(conversation.image_urls) > encoder.max_images:
            raise RequestError(
                f"they have more than {encoder.max_images} images (--max-images)", field
            )
        # Whatever is wrong with the text shows here, before any image has cost time.
        try:
            num_tokens = self._count_text(conversation)
        except MissingImageError:
            conversation = conversation.without_tool_images()
            num_tokens = self._count_text(conversation)

        images = []
        notes_by_index = {}
        num_bytes = 0
        for index, url in enumerate(conversation.image_urls):
            self._limits.raise_if_disconnected()
            room = self._max_model_len - num_tokens
            try:
                image = encoder.encode(url, salt, self._limits, room=room, runs_tower=runs_tower)
            except ValueError as error:
                if index not in conversation.tool_image_indices:
                    raise RequestError(f"image {index + 1} {error}", field) from None
                notes_by_index[index] = _note(str(error))
                continue
            num_tokens += image.num_tokens
            if runs_tower and num_tokens > self._max_model_len:
                counted_all = index + 1 == len(conversation.image_urls)
                raise ContextLengthError(str(num_tokens), self._max_model_len, field, counted_all)
            num_bytes += image.features.nbytes if image.features else 0
            if num_bytes > MAX_FEATURE_BYTES:
                limit = format_size(MAX_FEATURE_BYTES)
                raise RequestError(f"their images encode to over {limit}: send smaller ones", field)
            images.append(image)

        conversation = conversation.without_images(notes_by_index)
        token_ids = self._renderer.encode(conversation, None, [image.text for image in images])
        features = [image.features for image in images if image.features is not None]
        if not runs_tower:
            return token_ids, ()
        return place_images(token_ids, features, encoder, field)

    def _count_text(self, conversation: Conversation) -> int:
        placeholders = [self._encoder.format.placeholder] * len(conversation.image_urls)
        token_ids = self._renderer.encode(conversation, self._max_model_len, placeholders)
        return len(token_ids) - len(placeholders)


def _note(reason: str) -> str:
    return f"[An image was left out here, because it {reason}.]"


def place_images(
    token_ids: list[int], images: Sequence[ImageFeatures], encoder: ImageEncoder, field: str
) -> tuple[list[int], tuple[PlacedImage, ...]]:
    """Deal the prompt's image tokens out to the images. Return the ids that the decoder gets."""
    ids = np.array(token_ids, np.int64)
    positions = np.flatnonzero(ids == encoder.image_token_id)
    sizes = [len(image.embeds) for image in images]
    if len(positions) != sum(sizes):
        raise RequestError("their text has image tokens that belong to no image", field)
    ids[positions] = encoder.lookup_token_id
    shares = np.split(positions, np.cumsum(sizes))
    return ids.tolist(), tuple(map(PlacedImage, images, shares))
