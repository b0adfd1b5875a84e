"""This module loads a draft model. Nothing checks its logits, as a wrong draft costs only time."""

from dataclasses import replace

import torch

from worker.engine.speculative.draft_model import LoadedDraftModel
from worker.errors import LoadError
from worker.kv_cache.spec import single_group_layout
from worker.loading.checkpoint import Checkpoint
from worker.loading.classes import ModelClasses
from worker.loading.hardware import Hardware
from worker.loading.introspection import declared_context
from worker.loading.model import load_model
from worker.loading.tokenizer import load_tokenizer
from worker.model.spec import UnsupportedError
from worker.model.tracing.structure import find_structure
from worker.options import WorkerOptions
from worker.runners.capacity import MemoryBudget
from worker.runners.fused import FusedRunner
from worker.runners.fused_builder import backend_cache_specs, build_fused_runner
from worker.runners.selection import SelectedRunner

_TRACING_TOKENS = [7, 6, 5, 4, 3, 2, 1]  # Any tokens show a model's structure.
_DEFAULT_CONTEXT = 2048
# This share of the tokens must be the same. Models of one family differ in a few control tokens.
_MIN_VOCAB_OVERLAP = 0.99


class DraftModelLoader:
    """This class loads `--draft-model`, and builds a fused runner for it.

    It loads the weights first, on the first device, so that the memory plan allows for them.
    """

    def __init__(
        self, path: str, served_vocab: dict[str, int], hardware: Hardware, options: WorkerOptions
    ) -> None:
        if not options.speculation:
            raise LoadError("--draft-model is of no use with --no-speculation.")
        classes = ModelClasses(Checkpoint.find(path, None), options.trust_remote_code)
        common_tokens = served_vocab.items() & load_tokenizer(classes).get_vocab().items()
        if len(common_tokens) < _MIN_VOCAB_OVERLAP * len(served_vocab):
            raise LoadError(f"--draft-model {path} has another tokenizer than the served model.")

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
            raise LoadError(f"--draft-model {path} cannot be fused: {error}.") from None

        self.weight_bytes = self._loaded.plan.weight_bytes
        layout = single_group_layout(backend_cache_specs(self._decoder, self._loaded))
        if layout.state_bytes:
            raise LoadError(f"--draft-model {path} has recurrent layers, which cannot draft ahead.")
        self.cache_bytes_per_token = layout.bytes_per_slot

    def attach(
        self, served: SelectedRunner, budget: MemoryBudget, vocab_size: int
    ) -> LoadedDraftModel:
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
