"""Everything that the options name: the base, its adapters, and where the tokenizer is."""

import logging

from worker.errors import LoadError
from worker.loading.checkpoint import Checkpoint
from worker.loading.tokenizer import has_tokenizer
from worker.lora.weights import LoRAAdapter
from worker.options import WorkerOptions

log = logging.getLogger(__name__)


class ModelSources:
    def __init__(self, options: WorkerOptions) -> None:
        self.given = self.base = Checkpoint.find(options.model_path, options.revision)
        self.default: LoRAAdapter | None = None  # what a request gets that names none
        if self.given.is_adapter:
            self.default = LoRAAdapter(options.model_path, self.given)
            self.base = self.default.find_base()
        elif (self.given.folder / "adapter_config.json").is_file():
            log.warning("Serving the whole model's weights; --lora would add the adapter there")
        self.adapters = [self.default] if self.default else []
        for name, path in (item.split("=", 1) for item in options.lora):
            if name == options.model_path:
                raise LoadError(f"--lora {name}: the model itself has that name.")
            self.adapters.append(LoRAAdapter(name, Checkpoint.find(path)))
        self._tokenizer = (
            Checkpoint.find(options.tokenizer, weights=False) if options.tokenizer else None
        )

    def tokenizer_of(self, adapter: LoRAAdapter | None) -> Checkpoint:
        """Trainers save it beside an adapter, with any tokens or chat template that they added."""
        own = adapter.checkpoint if adapter and has_tokenizer(adapter.checkpoint) else self.base
        return self._tokenizer or own
