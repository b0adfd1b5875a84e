"""The vision encoder turns an image's URL into its features, and remembers the latest ones.

A chat sends all its images again in each turn. They are then found here by a hash of their bytes,
and their part of the prompt is found in the prefix cache.
"""

import hashlib
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from cachetools import LRUCache
from PIL import Image

from worker.engine.turns import ComputeLock
from worker.errors import GenerationError, QueueFullError, summarize_error
from worker.inputs.images import MAX_FEATURE_BYTES, EncodedImage
from worker.inputs.renderer import ImageFormat
from worker.options import WorkerOptions
from worker.request_types.limits import RequestLimits
from worker.sequence import ImageFeatures
from worker.sharing import yield_between_matmuls
from worker.vision import sources
from worker.vision.features import read_features
from worker.vision.towers import VisionTowers

_CACHE_BYTES = 512 << 20
# Requests hold their images' features while they wait, so new images are refused beyond this.
# It leaves room for the cache and for the largest request, so an idle server refuses none.
_MAX_HELD_BYTES = MAX_FEATURE_BYTES + 2 * _CACHE_BYTES


class VisionEncoder:
    """Any thread may call `encode`. The tower runs on a thread of its own, between engine steps."""

    def __init__(
        self, processor: Any, towers: VisionTowers, turns: ComputeLock, options: WorkerOptions
    ) -> None:
        template = processor.chat_template
        if isinstance(template, dict):
            template = template.get("default")
        self.format = ImageFormat(processor.image_token, template)
        self.max_images = options.max_images
        self.image_token_id: int = towers.config.image_token_id
        self.lookup_token_id = self.image_token_id  # `run_tower` finds out whether it is another.
        self.towers = towers
        self._processor = processor
        self._options = options
        self._turns = turns
        self._lock = threading.Lock()
        self._cache: LRUCache[bytes, EncodedImage] = LRUCache(_CACHE_BYTES, _size_of)
        self._held: weakref.WeakSet[ImageFeatures] = weakref.WeakSet()
        self._thread = ThreadPoolExecutor(1, "tokenwell-vision")

    def start_yielding(self) -> None:
        """Make the tower pause for other streams' steps. From now on, it runs only in a turn."""
        yield_between_matmuls(self.towers.model, self._turns, self._options.max_pause)

    def encode(
        self, url: str, salt: bytes, limits: RequestLimits, *, room: int, runs_tower: bool
    ) -> EncodedImage:
        options = self._options
        if not sources.is_data_url(url):
            limits.reserve_image()
        data = sources.read_bytes(url, options.image_hosts, options.max_image_size)
        digest = hashlib.sha256(salt + data).digest()
        with self._lock:
            cached = self._cache.get(digest)
        if cached is not None:
            return cached
        limits.reserve_image()
        return self._thread.submit(self._encode_new, data, digest, room, runs_tower).result()

    def preprocess(self, image: Image.Image, text: str) -> dict[str, Any]:
        """Return the model's inputs for a text that has one placeholder."""
        inputs = self._processor(
            text=[text], images=[[image]], return_tensors="pt", add_special_tokens=False
        )
        return dict(inputs)

    @torch.inference_mode()
    def run_tower(self, inputs: dict[str, Any], digest: bytes) -> ImageFeatures:
        arguments = self.towers.language_model_inputs(inputs)
        rows = (inputs["input_ids"][0] == self.image_token_id).nonzero()[:, 0]
        self.lookup_token_id = int(arguments["looked_up_ids"][0, rows[0]])
        return read_features(digest, arguments, rows, self.towers.language_model)

    def _encode_new(self, data: bytes, digest: bytes, room: int, runs_tower: bool) -> EncodedImage:
        with self._lock:  # Another request may have brought the same image meanwhile.
            if digest in self._cache:
                return self._cache[digest]
        image = sources.decode(data, self._options.max_image_pixels)
        try:
            inputs = self.preprocess(image, self.format.placeholder)
        except Exception as error:
            raise ValueError(
                f"is refused by the model's processor: {summarize_error(error)}"
            ) from error
        token_ids = inputs["input_ids"][0].tolist()
        text = self._processor.tokenizer.decode(token_ids, clean_up_tokenization_spaces=False)
        if not runs_tower or len(token_ids) > room:
            return EncodedImage(text, len(token_ids), None)

        features = self._features_in_turn(inputs, digest)
        if features.is_bidirectional and len(features.embeds) > self._options.max_step_tokens:
            raise ValueError(
                f"has {len(features.embeds)} tokens that must be computed together, and one step "
                f"holds {self._options.max_step_tokens} (--max-step-tokens)"
            )
        encoded = EncodedImage(text, len(token_ids), features)
        self._held.add(features)
        if features.nbytes <= _CACHE_BYTES:
            with self._lock:
                self._cache[digest] = encoded
        return encoded

    def _features_in_turn(self, inputs: dict[str, Any], digest: bytes) -> ImageFeatures:
        if sum(features.nbytes for features in self._held) > _MAX_HELD_BYTES:
            raise QueueFullError("Too many images are waiting already. Try again shortly.")
        try:
            with self._turns:
                return self.run_tower(inputs, digest)
        except Exception as error:
            raise GenerationError(f"The vision tower failed: {summarize_error(error)}") from error


def _size_of(image: EncodedImage) -> int:
    return image.features.nbytes if image.features else 0
