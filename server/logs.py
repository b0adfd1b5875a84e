"""This module configures logging, as text or as JSON lines.

A record may carry structured values in `extra={"fields": {...}}`, which both formats show.
"""

import json
import logging
import os
import re
import sys

# A plain value is printable ASCII with no space, double quote or equals sign.
_PLAIN_VALUE = re.compile(r"[!#-<>-~]+")


class JsonFormatter(logging.Formatter):
    """This formatter writes each record as one JSON object."""

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": self.formatTime(record, "%Y-%m-%dT%H:%M:%S%z"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line)


class TextFormatter(logging.Formatter):
    """This formatter writes the message, and then the record's fields as `name=value`."""

    def __init__(self) -> None:
        super().__init__("%(asctime)s %(levelname)-7s %(message)s", "%Y-%m-%d %H:%M:%S")

    def formatMessage(self, record: logging.LogRecord) -> str:
        line = super().formatMessage(record)
        for name, value in getattr(record, "fields", {}).items():
            line += f" {name}={_format_value(value)}"
        return line


def _format_value(value: object) -> str:
    """Return the value as text, in quotes if it could be mistaken for further fields or lines."""
    if _PLAIN_VALUE.fullmatch(str(value)):
        return str(value)
    return json.dumps(value)


def configure_logs(log_format: str, level: str) -> None:
    """Send all logs to stderr. `level` applies to our packages, and others log only warnings."""
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(JsonFormatter() if log_format == "json" else TextFormatter())
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.captureWarnings(True)
    for package in ("server", "worker"):
        logging.getLogger(package).setLevel(level.upper())

    if log_format == "json" or not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")  # transformers obeys this too.
    os.environ.setdefault("TQDM_DELAY", "1")  # Work that takes under a second shows no bar.


def adopt_library_logs() -> None:
    """Send the logs of transformers and the hub client through our handler.

    Each attaches a handler of its own when it is imported, so call this after the import.
    """
    for name in ("transformers", "huggingface_hub"):
        logging.getLogger(name).handlers.clear()
        logging.getLogger(name).propagate = True
