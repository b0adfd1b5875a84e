"""Log formats."""

import json
import logging
import os
import re
import sys


class JsonFormatter(logging.Formatter):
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
    def __init__(self) -> None:
        super().__init__("%(asctime)s %(levelname)-7s %(message)s", "%Y-%m-%d %H:%M:%S")

    def formatMessage(self, record: logging.LogRecord) -> str:
        fields = getattr(record, "fields", {}).items()
        return super().formatMessage(record) + "".join(f" {k}={_word(v)}" for k, v in fields)


def _word(value: object) -> str:
    """Quoted, if it could pass for further fields or lines."""
    return str(value) if re.fullmatch(r"[!#-<>-~]+", str(value)) else json.dumps(value)


def configure_logs(form: str, level: str) -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(JsonFormatter() if form == "json" else TextFormatter())
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.captureWarnings(True)
    if form == "json" or not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")  # transformers' too
    os.environ.setdefault("TQDM_DELAY", "1")  # no bar for what takes no time
    for package in ("server", "worker"):
        logging.getLogger(package).setLevel(level.upper())


def adopt_library_logs() -> None:
    """transformers and the hub client attach handlers of their own when they are imported."""
    for name in ("transformers", "huggingface_hub"):
        logging.getLogger(name).handlers.clear()
        logging.getLogger(name).propagate = True
