"""Building the worker for a process that is ours alone."""

import gc
import logging
import sys
from typing import TYPE_CHECKING

from server.logs import adopt_library_logs
from server.settings import Settings

if TYPE_CHECKING:
    from worker.api.model_worker import ModelWorker

log = logging.getLogger(__name__)


def check_names(settings: Settings) -> None:
    """Refuse a model that does not exist, before the slow imports."""
    from worker.api import (
        preflight,  # only now, since the hub's client reads its variables on import
    )

    adopt_library_logs()
    preflight.check_names(settings)


def load_worker(settings: Settings) -> "ModelWorker":
    check_names(settings)
    log.info("Importing torch and transformers")
    from worker.api.model_worker import ModelWorker

    adopt_library_logs()
    worker = ModelWorker(**settings.worker_options())
    # A full collection over transformers' objects would stall every stream for a quarter second.
    gc.freeze()
    # The engine gives up the GIL many times a step; it must not wait long to get it back.
    sys.setswitchinterval(0.001)
    return worker
