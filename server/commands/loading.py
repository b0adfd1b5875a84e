"""This module loads the model for a command, and tunes the process for serving it."""

import gc
import logging
import sys
from typing import TYPE_CHECKING

from server.logs import adopt_library_logs
from server.model_list import settings_of_each_model
from server.settings import Settings
from worker.api import DEFAULT_HEAD_BITS, NF4_BITS, TokenwellError, WorkerOptions

if TYPE_CHECKING:
    from worker.api.model_worker import ModelWorker, SharedResources

log = logging.getLogger(__name__)

# The engine releases the GIL many times in each step, and must not wait long to get it back.
_GIL_SWITCH_SECONDS = 0.001
_PLAIN_NF4_HINT = (
    "The weights are in plain NF4, which costs noticeable quality. --calibrate loses less than "
    "half as much, at the same size and speed, after one slow start"
)


def check_model_exists(settings: Settings) -> None:
    """Raise if a model, adapter or template does not exist, before the slow imports begin."""
    # The hub's client reads its variables on import, so this import must follow `export_dotenv`.
    from worker.api import preflight

    adopt_library_logs()
    preflight.check_paths_exist(settings)


def load_workers(settings: Settings) -> list[tuple["ModelWorker", Settings]]:
    """Load each model, and return it with its own settings.

    This changes interpreter-wide settings, so the process must be ours alone.
    """
    models = settings_of_each_model(settings)
    for model in models:
        if model.bits != NF4_BITS and not model.calibrate:
            raise TokenwellError("--bits needs --calibrate.")
        if model.head_bits != DEFAULT_HEAD_BITS and not model.calibrate:
            raise TokenwellError("--head-bits needs --calibrate.")
        check_model_exists(model)
    log.info("Importing torch and transformers")
    # The imports make a million objects that all stay, so collecting among them only takes time.
    gc.disable()
    try:
        from worker.api.model_worker import SharedResources
    finally:
        gc.freeze()
        gc.enable()

    adopt_library_logs()
    # A KV cache takes what memory is left, so the models that have one are loaded last.
    generates = [True] if len(models) == 1 else list(map(_generates, models))
    shared = SharedResources(sum(generates))
    workers = {}
    for index in sorted(range(len(models)), key=generates.__getitem__):
        workers[index] = _load_worker(models[index], shared)
    # A full collection over transformers' objects would stall every stream for a quarter second.
    gc.freeze()
    sys.setswitchinterval(_GIL_SWITCH_SECONDS)
    return [(workers[index], model) for index, model in enumerate(models)]


def _generates(settings: Settings) -> bool:
    from worker.api import preflight

    return preflight.task_of(settings) == "generate"


def _load_worker(settings: Settings, shared: "SharedResources") -> "ModelWorker":
    from worker.api.model_worker import ModelWorker

    options = settings.worker_options()
    if settings.calibrate:
        from worker.api.quantize import calibrated_checkpoint

        original = WorkerOptions(**options)
        with calibrated_checkpoint(original, settings.bits, settings.head_bits) as folder:
            options.update(model_path=folder, revision=None, tokenizer=None)
            worker = ModelWorker(**options, shared=shared)
    else:
        worker = ModelWorker(**options, shared=shared)
    if worker.info.dtype == "int4" and worker.info.quantized_by is None:
        log.info(_PLAIN_NF4_HINT)
    return worker
