"""This module loads a checkpoint's vision tower, and checks the fused runner with an image.

A failure only turns images off. The model then still serves text, and /info says why.
"""

import logging
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from worker.engine.batch import Chunk, ForwardBatch, page_tables_on
from worker.engine.runner import Runner
from worker.engine.turns import ComputeLock
from worker.errors import LoadError, is_device_lost, summarize_error
from worker.inputs.images import place_images
from worker.kv_cache.page_pool import pages_for
from worker.loading.checkpoint import Checkpoint
from worker.loading.model import LoadedModel
from worker.options import WorkerOptions
from worker.runners.checks import INT8_CACHE_TOLERANCE, Check, Checker
from worker.runners.selection import SelectedRunner
from worker.sequence import SequenceInfo
from worker.tokenizer import HFTokenizer
from worker.vision.encoder import VisionEncoder
from worker.vision.processor import PROCESSOR_FILES, load_processor
from worker.vision.towers import VisionTowers

log = logging.getLogger(__name__)

CHECK_NAME = "fused = own forward, with an image"
# This makes few tiles, and its sides differ so that swapped axes would show.
_PROBE_SIZE = (64, 256, 3)
_TEXT_BEFORE = "Look:"
_TEXT_AFTER = " The old well behind the farm"
_PROBE_POSITIONS = 4


@dataclass(frozen=True)
class ImageSupport:
    """A model has an encoder, or else a reason why it takes only text."""

    encoder: VisionEncoder | None
    reason: str = ""
    check: Check | None = None

    @property
    def nbytes(self) -> int:
        return self.encoder.towers.nbytes if self.encoder else 0


def load_vision(
    checkpoint: Checkpoint,
    loaded: LoadedModel,
    tokenizer: HFTokenizer,
    max_bytes: int,
    turns: ComputeLock,
    options: WorkerOptions,
) -> ImageSupport:
    config = {} if checkpoint.gguf else checkpoint.read_json("config.json")
    if "vision_config" not in config:
        return ImageSupport(None, "the checkpoint has no vision tower")
    if options.max_images == 0:
        return ImageSupport(None, "--max-images is 0")
    if not any((checkpoint.folder / file).is_file() for file in PROCESSOR_FILES):
        return ImageSupport(None, f"the checkpoint has no {PROCESSOR_FILES[0]}")
    log.info("Loading the vision tower")
    try:
        processor = load_processor(checkpoint, config["model_type"], tokenizer)
        towers = VisionTowers(checkpoint, loaded, max_bytes)
        return ImageSupport(VisionEncoder(processor, towers, turns, options))
    except Exception as error:
        return _declined(error)


def check_vision(
    support: ImageSupport, selected: SelectedRunner, loaded: LoadedModel, max_step_tokens: int
) -> ImageSupport:
    """Return `support` if the runner treats an image as the checkpoint's own forward does."""
    encoder = support.encoder
    if encoder is None:
        return support
    try:
        if selected.decoder is None:
            raise LoadError("images need the fused runner")
        with encoder.towers.blocks_skipped():
            check = _compare(encoder, selected, loaded, max_step_tokens)
        if not check.passed:
            # The quick features are unlike any that the decoder was trained on, and may amplify
            # the rounding of a quantized one. The whole tower is slower, and has the last word.
            with encoder.towers.first_outputs_repeated():
                check = _compare(encoder, selected, loaded, max_step_tokens)
        if not check.passed:
            raise LoadError(
                f"the fused runner differs from the model's own forward ({check.detail})"
            )
    except Exception as error:
        return _declined(error)
    encoder.start_yielding()
    return ImageSupport(encoder, check=check)


def _declined(error: Exception) -> ImageSupport:
    if is_device_lost(error):
        raise error
    log.debug("Setting up images failed", exc_info=error)
    reason = (str(error) if isinstance(error, LoadError) else summarize_error(error)).rstrip(".")
    log.warning("Serving only text, because %s", reason)
    return ImageSupport(None, reason)


def _compare(
    encoder: VisionEncoder, selected: SelectedRunner, loaded: LoadedModel, max_step_tokens: int
) -> Check:
    image = Image.fromarray(
        np.random.default_rng(0).integers(256, size=_PROBE_SIZE, dtype=np.uint8)
    )
    placeholder = encoder.format.placeholder
    inputs = encoder.preprocess(image, _TEXT_BEFORE + placeholder + _TEXT_AFTER)
    # A request's image is encoded without any text around it, so the probe's is too.
    features = encoder.run_tower(encoder.preprocess(image, placeholder), digest=b"")
    token_ids, images = place_images(inputs["input_ids"][0].tolist(), [features], encoder, "")

    layout = selected.runner.traits.cache_layout
    assert layout is not None
    if pages_for(len(token_ids)) * len(layout.groups) > selected.capacity.num_pages:
        raise LoadError(f"the KV cache is too small for an image of {len(token_ids)} tokens")
    sequence = SequenceInfo(token_ids, images=images)
    expected = encoder.towers.own_logits(inputs, _PROBE_POSITIONS)
    checker = Checker(expected, loaded.plan.weight_format.value, loaded.kernel_name)
    return checker.verify(
        CHECK_NAME,
        lambda: _fused_logits(selected.runner, sequence, len(layout.groups), max_step_tokens),
        INT8_CACHE_TOLERANCE if layout.is_int8 else 0,
    )


def _fused_logits(runner: Runner, whole: SequenceInfo, num_groups: int, step_tokens: int) -> Tensor:
    """Prefill the prompt in chunks, and decode its last tokens one by one."""
    tables = page_tables_on(range(pages_for(len(whole.tokens))), num_groups)
    prompt_length = len(whole.tokens) - _PROBE_POSITIONS + 1
    sequence = SequenceInfo(whole.tokens[:prompt_length], images=whole.images)
    start = 0
    while start < prompt_length:
        end = sequence.chunk_end_near(start, min(start + step_tokens, prompt_length))
        output = runner.run(ForwardBatch((Chunk.of(sequence, start, end, tables),)))
        start = end
    rows = [output.logits.numpy().copy()]
    for token in whole.tokens[prompt_length:]:
        sequence.tokens.append(token)
        decode = Chunk.of(sequence, len(sequence.tokens) - 1, page_tables=tables)
        rows.append(runner.run(ForwardBatch((decode,))).logits.numpy().copy())
    return torch.from_numpy(np.concatenate(rows))
