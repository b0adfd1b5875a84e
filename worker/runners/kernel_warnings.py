"""transformers warns that a model is slow without packages such as flash-linear-attention.

That is true only where the model's own code serves requests on a GPU. The start-up checks run that
code for every model, so its warnings are held back until the runner has been chosen.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

_LOGGER_NAME = "transformers.integrations.hub_kernels"
_WARNING_TEXT = "falling back to its reference PyTorch implementation"


@contextmanager
def holding_kernel_warnings() -> Iterator[list[str]]:
    """Yield a list that collects those warnings in place of the log."""
    held: list[str] = []

    def should_log(record: logging.LogRecord) -> bool:
        if _WARNING_TEXT not in record.getMessage():
            return True
        held.append(record.getMessage())
        return False

    logger = logging.getLogger(_LOGGER_NAME)
    logger.addFilter(should_log)
    try:
        yield held
    finally:
        logger.removeFilter(should_log)
