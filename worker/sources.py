"""This module finds all that the options name: the base model, its adapters and the tokenizer."""

import logging

from worker.errors import LoadError
from worker.loading.checkpoint import Checkpoint
from worker.loading.tokenizer import has_tokenizer
from worker.lora.weights import LoRAAdapter
from worker.options import WorkerOptions

log = logging.getLogger(__name__)


class ModelSources:
    """These are the checkpoints that one worker serves.

    `given` is what `--model-path` names. If that is an adapter, `base` is the model that it was
    trained on, and `default` is the adapter, which then serves each request that names no other.
    """

    def __init__(self, options: WorkerOptions) -> None:
        self.requested = Checkpoint.find(options.model_path, options.revision)
        self.base = self.requested
        self.default_adapter: LoRAAdapter | None = None
        self.adapters: list[LoRAAdapter] = []
        if self.requested.is_adapter:
            self.default_adapter = LoRAAdapter(options.model_path, self.requested)
            self.base = self.default_adapter.find_base()
            self.adapters.append(self.default_adapter)
        elif (self.requested.folder / "adapter_config.json").is_file():
            log.warning("Serving the whole model's weights; --lora would add the adapter there")

        if options.lora_dir is not None and not options.lora_dir.expanduser().is_dir():
            raise LoadError(f"--lora-dir: there is no folder {options.lora_dir}.")
        if options.lora_dir is not None and self.default_adapter is not None:
            raise LoadError("--lora-dir needs a base model, and --model-path names an adapter.")

        for name_and_path in options.lora:
            name, path = name_and_path.split("=", 1)
            if name == options.model_path:
                raise LoadError(f"--lora {name}: the model itself has that name.")
            self.adapters.append(LoRAAdapter(name, Checkpoint.find(path)))

        self._tokenizer_override: Checkpoint | None = None
        if options.tokenizer:
            self._tokenizer_override = Checkpoint.find(options.tokenizer, weights=False)

    def tokenizer_of(self, adapter: LoRAAdapter | None) -> Checkpoint:
        """Return the checkpoint that holds the tokenizer for an adapter, or for the base model.

        Trainers save the tokenizer beside an adapter, with any tokens or chat template they added.
        """
        if self._tokenizer_override is not None:
            return self._tokenizer_override
        if adapter is not None and has_tokenizer(adapter.checkpoint):
            return adapter.checkpoint
        return self.base
