"""This module loads, replaces and unloads LoRA adapters while the engine serves requests.

A request keeps the adapter that it started with. So an adapter that has been replaced or unloaded
only loses its name at first, and gives up its weights when its last request is gone.
"""

import logging
import weakref
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from worker.engine.engine import Engine
from worker.errors import (
    LoadError,
    RequestError,
    UnknownModelError,
    is_device_lost,
    summarize_error,
)
from worker.inputs.factory import InputProcessorFactory
from worker.inputs.processor import InputProcessor
from worker.loading.checkpoint import Checkpoint
from worker.loading.introspection import CausalModel
from worker.lora.layers import BASE_ADAPTER_ID, LoRAManager
from worker.lora.weights import LoRAAdapter
from worker.model.spec import UnsupportedError

log = logging.getLogger(__name__)

MAX_ADAPTERS = 64


class _Lease:
    """An adapter's input processor and its requests all refer to one of these."""


class AdapterLoader:
    """Any thread may call `load` and `unload`. They wait for the engine to finish its step."""

    def __init__(
        self,
        folder: Path,
        model: CausalModel,
        manager: LoRAManager,
        update_runner: Callable[[int | None], None],
        factory: InputProcessorFactory,
        processors: dict[str, InputProcessor],
        engine: Engine,
    ) -> None:
        """`processors` is the table by which requests find their adapter, with the model first."""
        self._folder = folder.expanduser().resolve()
        self._model = model
        self._manager = manager
        self._update_runner = update_runner
        self._factory = factory
        self._processors = processors
        self._engine = engine
        for processor in list(processors.values())[1:]:
            self._give_lease(processor)

    def load(self, name: str, path: str, *, replaces: bool) -> None:
        """Load the adapter at a path within the folder. On an error, nothing has changed."""
        task = partial(self._load, name, self._confined(path), replaces)
        self._engine.between_steps(task).result()

    def unload(self, name: str) -> None:
        self._engine.between_steps(partial(self._unload, name)).result()

    def _confined(self, path: str) -> Path:
        """Return the adapter's folder. The error does not tell what exists outside ours."""
        try:
            resolved = (self._folder / path).resolve()
            if resolved.is_relative_to(self._folder) and resolved.is_dir():
                return resolved
        except (OSError, ValueError, RuntimeError):  # It has a null byte, or is a loop of links.
            pass
        raise RequestError("it is not a folder within --lora-dir", "lora_path")

    def _load(self, name: str, path: Path, replaces: bool) -> None:
        model_name, *adapter_names = self._processors
        if name == model_name:
            raise RequestError("the model itself has that name", "lora_name")
        if name in adapter_names and not replaces:
            raise RequestError("it is loaded already: send load_inplace to replace it", "lora_name")
        if name not in adapter_names and len(adapter_names) >= MAX_ADAPTERS:
            raise RequestError(f"{MAX_ADAPTERS} adapters are loaded already: unload one first.")
        try:
            adapter = LoRAAdapter(name, Checkpoint(name, path))
            like = self._processors[model_name]
            shared = self._factory.build_for_new_adapter(self._model, adapter, like)
            adapter_id = self._install(adapter)
        except (LoadError, UnsupportedError) as error:
            raise RequestError(f"The adapter cannot be loaded: {str(error).rstrip('.')}.") from None
        except Exception as error:
            if is_device_lost(error):
                raise
            raise RequestError(f"The adapter cannot be loaded: {summarize_error(error)}") from error
        processor = shared.for_adapter(adapter_id)
        self._give_lease(processor)
        self._processors[name] = processor
        log.info("Loaded the adapter %s from %s", name, path)

    def _install(self, adapter: LoRAAdapter) -> int:
        manager = self._manager
        adapter_id = manager.add(adapter.name, adapter.load_weights(self._model))
        try:
            if manager.vocab_sizes[adapter_id] != manager.vocab_sizes[BASE_ADAPTER_ID]:
                raise LoadError("it adds tokens, so it must be given to --lora at start-up")
            with torch.inference_mode():
                self._update_runner(adapter_id)
        except Exception:
            self._remove_weights(adapter_id)
            raise
        return adapter_id

    def _unload(self, name: str) -> None:
        _, *adapter_names = self._processors
        if name not in adapter_names:
            raise UnknownModelError(list(self._processors))
        del self._processors[name]
        log.info("Unloaded the adapter %s", name)

    def _give_lease(self, processor: InputProcessor) -> None:
        processor.adapter_lease = _Lease()
        loader = weakref.ref(self)  # A closed worker must not keep its model through this.
        finalizer = weakref.finalize(
            processor.adapter_lease, _release, loader, processor.adapter_index
        )
        finalizer.atexit = False

    def _remove_weights(self, adapter_id: int) -> None:
        self._manager.remove(adapter_id)
        with torch.inference_mode():
            self._update_runner(None)


def _release(reference: "weakref.ref[AdapterLoader]", adapter_id: int) -> None:
    if loader := reference():
        loader._engine.between_steps(partial(loader._remove_weights, adapter_id))
