"""The command: `serve` (the default), `check`, `quantize` and `ray`."""

import argparse
import logging
import os
import signal
import sys
from typing import NoReturn

from server.environment import SettingsError, complaints
from server.logs import configure_logs
from server.settings import (
    KNOWN,
    CheckSettings,
    QuantizeSettings,
    RaySettings,
    Settings,
    parse_settings,
)
from worker.errors import TokenwellError

log = logging.getLogger(__name__)

_COMMANDS: dict[str, tuple[type[Settings], str]] = {
    "serve": (Settings, "Stream tokens from a Hugging Face causal language model."),
    "check": (CheckSettings, "Load a model, run the start-up checks, and report."),
    "quantize": (QuantizeSettings, "Write an NF4 checkpoint that is rounded with care."),
    "ray": (RaySettings, "Serve several replicas on Ray Serve."),
}
_EPILOG = (
    "Other commands: `check`, `quantize` and `ray`. Every flag is also a variable, such as "
    "TOKENWELL_MODEL_PATH, and a line of a .env file."
)


def main(arguments: list[str] | None = None) -> NoReturn:
    arguments = sys.argv[1:] if arguments is None else list(arguments)
    command = arguments.pop(0) if arguments and arguments[0] in _COMMANDS else "serve"
    cls, description = _COMMANDS[command]
    name = "tokenwell" if command == "serve" else f"tokenwell {command}"
    parser = argparse.ArgumentParser(
        name, f"{name} [flags], which --help lists", description, _EPILOG
    )
    try:
        status = _run(parse_settings(cls, arguments, parser))
    except TokenwellError as error:
        print(f"tokenwell: {error}", file=sys.stderr)
        status = 2 if isinstance(error, SettingsError) else 1
    _exit(status)


def _run(settings: Settings) -> int:
    configure_logs(settings.log_format, settings.log_level)
    for complaint in complaints(os.environ, KNOWN):
        log.warning(complaint)
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    if settings.log_format == "json":
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if isinstance(settings, RaySettings):
        from server.commands.ray import run_on_ray

        return run_on_ray(settings)
    if isinstance(settings, QuantizeSettings):
        from server.commands.quantize import quantize

        return quantize(settings)
    # Until the server takes these over, there is nothing to finish.
    signal.signal(signal.SIGINT, lambda *_: _exit(130))
    signal.signal(signal.SIGTERM, lambda *_: _exit(0))
    if isinstance(settings, CheckSettings):
        from server.commands.check import check

        return check(settings)
    from server.commands.serve import serve

    return serve(settings)


def _exit(status: int) -> NoReturn:
    """At once: a thread that is loading or stuck in a step cannot be interrupted."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except (OSError, RuntimeError):  # closed, or the signal came in the middle of a write
            continue
    os._exit(status)
