"""This module loads a draft model. Nothing checks its logits, as a wrong draft costs only time."""

import logging
from dataclasses import replace

import torch
from torch.nn import functional

from worker.engine.batch import Int64Array
from worker.engine.speculative.draft_model import LoadedDraftModel
from worker.errors import LoadError, summarize_error
from worker.kv_cache.spec import single_group_layout
from worker.loading.checkpoint import Checkpoint
from worker.loading.classes import ModelClasses
from worker.loading.hardware import Hardware
from worker.loading.introspection import declared_context
from worker.loading.model import load_model
from worker.loading.mtp import MtpInputWeights, one_layer_classes, read_mtp_input_weights
from worker.loading.tokenizer import load_tokenizer
from worker.model import reference
from worker.model.spec import UnsupportedError
from worker.model.tracing.structure import find_structure
from worker.options import WorkerOptions
from worker.quantization.factory import NativeMatrixFactory
from worker.quantization.policy import ParameterRole
from worker.runners.capacity import MemoryBudget
from worker.runners.fused import FusedRunner
from worker.runners.fused_builder import backend_cache_specs, build_fused_runner
from worker.runners.selection import SelectedRunner
from worker.sampling.params import FloatArray

log = logging.getLogger(__name__)

_TRACING_TOKENS = [7, 6, 5, 4, 3, 2, 1]  # Any tokens show a model's structure.
_DEFAULT_CONTEXT = 2048
# This share of the tokens must be the same. Models of one family differ in a few control tokens.
_MIN_VOCAB_OVERLAP = 0.99


class DraftModelLoader:
    """This class loads a draft model onto the first device, and later builds its runner."""

    def __init__(
        self, name: str, classes: ModelClasses, hardware: Hardware, options: WorkerOptions
    ) -> None:
        """`name` says what the model is, in messages."""
        self.name = name
        first_device = replace(hardware, devices=hardware.devices[:1], budgets=hardware.budgets[:1])
        self._loaded = load_model(classes, first_device, options)
        model = self._loaded.model
        self._context_length = declared_context(model.config.get_text_config()) or _DEFAULT_CONTEXT
        try:
            with torch.inference_mode():
                self._decoder, _ = find_structure(
                    self._loaded,
                    classes.cache_factory(model),
                    _TRACING_TOKENS,
                    self._context_length,
                )
        except UnsupportedError as error:
            raise LoadError(f"{name} cannot be fused: {error}.") from None

        self.weight_bytes = self._loaded.plan.weight_bytes
        layout = single_group_layout(backend_cache_specs(self._decoder, self._loaded))
        if layout.state_bytes:
            raise LoadError(f"{name} has recurrent layers, which cannot draft ahead.")
        self.cache_bytes_per_token = layout.bytes_per_slot

    def attach(
        self, served: SelectedRunner, budget: MemoryBudget, vocab_size: int
    ) -> LoadedDraftModel | None:
        """Build the draft model's runner, with as many pages as the served model's."""
        if not isinstance(served.runner, FusedRunner):
            raise LoadError(
                f"--draft-model needs the fused runner, which is not in use ({served.reason})."
            )
        context_length = min(self._context_length, served.capacity.context_length)
        budget = replace(budget, context_length=context_length, fixed_capacity=served.capacity)
        runner = build_fused_runner(self._decoder, self._loaded, budget, served.make_logits).runner
        served.runner.draft_runner = runner
        vocab_size = min(vocab_size, self._decoder.embedding.out_features)
        return LoadedDraftModel(runner, context_length, vocab_size)


class MtpLoader(DraftModelLoader):
    """This class loads a checkpoint's multi-token prediction layer as a draft model."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        input_weights: MtpInputWeights,
        hardware: Hardware,
        options: WorkerOptions,
    ) -> None:
        super().__init__("the MTP layer", one_layer_classes(checkpoint), hardware, options)
        norm = self._decoder.final_norm
        assert norm is not None and self._loaded.kernels is not None
        # These are norms of the same class as the last, which may add an offset to its weight.
        self._embedding_norm = replace(norm, weight=input_weights.embedding_norm + norm.offset)
        self._hidden_norm = replace(norm, weight=input_weights.hidden_norm + norm.offset)
        hidden_size = self._decoder.hidden_size
        if input_weights.projection.shape != (hidden_size, 2 * hidden_size):
            raise LoadError("its input projection has an unknown shape")
        self._projection = NativeMatrixFactory(self._loaded.kernels).create(
            self.name,
            input_weights.projection,
            self._loaded.plan.policy.format_of(ParameterRole.ADAPTER_LINEAR),
            transposed=False,
        )
        self.weight_bytes += self._projection.nbytes

    def attach(
        self, served: SelectedRunner, budget: MemoryBudget, vocab_size: int
    ) -> LoadedDraftModel | None:
        """Give the layer the served model's embedding and lm_head. It needs the fused runner."""
        decoder = served.decoder
        if decoder is None:
            return None
        self._decoder = replace(self._decoder, embedding=decoder.embedding, lm_head=decoder.lm_head)
        draft_model = super().attach(served, budget, vocab_size)
        assert draft_model is not None
        return replace(draft_model, embed=self._embed)

    @torch.inference_mode()
    def _embed(self, token_ids: Int64Array, previous_hidden: FloatArray) -> FloatArray:
        table = self._decoder.embedding.weight
        embeddings = functional.embedding(torch.tensor(token_ids), table).float()
        halves = [
            reference.norm(self._embedding_norm, embeddings * self._decoder.embedding_scale),
            reference.norm(self._hidden_norm, torch.from_numpy(previous_hidden)),
        ]
        return self._projection.multiply(torch.cat(halves, 1)).numpy()


def load_draft_model(
    path: str, served_vocab: dict[str, int], hardware: Hardware, options: WorkerOptions
) -> DraftModelLoader:
    """Load the model that `--draft-model` names."""
    if not options.speculation:
        raise LoadError("--draft-model is of no use with --no-speculation.")
    classes = ModelClasses(Checkpoint.find(path, None), options.trust_remote_code)
    common_tokens = served_vocab.items() & load_tokenizer(classes).get_vocab().items()
    if len(common_tokens) < _MIN_VOCAB_OVERLAP * len(served_vocab):
        raise LoadError(f"--draft-model {path} has another tokenizer than the served model.")
    return DraftModelLoader(f"--draft-model {path}", classes, hardware, options)


def load_mtp_layer(
    checkpoint: Checkpoint, hardware: Hardware, options: WorkerOptions
) -> MtpLoader | None:
    """Load the checkpoint's MTP layer, if it has one. A failure only costs speed."""
    try:
        input_weights = read_mtp_input_weights(checkpoint)
        if input_weights is None:
            return None
        log.info("Loading the multi-token prediction (MTP) layer")
        return MtpLoader(checkpoint, input_weights, hardware, options)
    except Exception as error:
        log.debug("Loading the MTP layer failed", exc_info=True)
        log.warning("The checkpoint's MTP layer is not used: %s", summarize_error(error))
        return None
