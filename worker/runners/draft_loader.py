"""Loading a draft model. Nothing checks its logits: a wrong guess costs only time."""

from dataclasses import replace

import torch

from worker.engine.speculative.draft_model import LoadedDraftModel
from worker.errors import LoadError
from worker.loading.checkpoint import Checkpoint
from worker.loading.classes import ModelClasses
from worker.loading.hardware import Hardware
from worker.loading.introspection import declared_context
from worker.loading.model import load_model
from worker.loading.tokenizer import load_tokenizer
from worker.model.spec import UnsupportedError
from worker.model.tracing.finding import find_structure
from worker.options import WorkerOptions
from worker.runners.capacity import MemoryBudget
from worker.runners.fused import FusedRunner
from worker.runners.selection import SelectedRunner, fused_runner, fused_token_bytes

_TEXT = list(range(7, 0, -1))  # any tokens show its structure
_LEAST_AGREEMENT = 0.99  # of the tokens; models of one family differ in a few control tokens


class DraftModelLoader:
    """It is loaded first, on the first device, so that the served model's plan can allow for it."""

    def __init__(
        self, path: str, vocabulary: dict[str, int], hardware: Hardware, options: WorkerOptions
    ) -> None:
        if not options.speculation:
            raise LoadError("--draft-model is of no use with --no-speculation.")
        classes = ModelClasses(Checkpoint.find(path, None), options.trust_remote_code)
        agreed = vocabulary.items() & load_tokenizer(classes).get_vocab().items()
        if len(agreed) < _LEAST_AGREEMENT * len(vocabulary):
            raise LoadError(f"--draft-model {path} has another tokenizer than the served model.")
        first = replace(hardware, devices=hardware.devices[:1], budgets=hardware.budgets[:1])
        self._loaded = loaded = load_model(classes, first, options)
        self._context = declared_context(loaded.model.config.get_text_config()) or 2048
        try:
            with torch.inference_mode():
                self._decoder, _ = find_structure(
                    loaded, classes.cache_maker(loaded.model), _TEXT, self._context
                )
        except UnsupportedError as error:
            raise LoadError(f"--draft-model {path} cannot be fused: {error}.") from None
        self.weight_bytes = loaded.plan.weight_bytes
        self.token_bytes = fused_token_bytes(self._decoder, loaded)

    def beside(
        self, choice: SelectedRunner, budget: MemoryBudget, vocabulary: int
    ) -> LoadedDraftModel:
        if not isinstance(choice.runner, FusedRunner):
            raise LoadError(f"--draft-model needs the fused runner, and this is {choice.reason}.")
        context = min(self._context, choice.capacity.context)
        own = replace(budget, context=context, settled=choice.capacity)
        runner, *_ = fused_runner(self._decoder, self._loaded, own, choice.make_logits)
        choice.runner.follower = runner
        return LoadedDraftModel(
            runner, context, min(vocabulary, self._decoder.embedding.out_features)
        )
