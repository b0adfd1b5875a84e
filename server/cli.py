"""The command: `serve` (the default), `check`, `quantize` and `ray`."""

import argparse
import logging
import os
import signal
import sys
from typing import NoReturn

from server import VERSION
from server.env_file import export_dotenv
from server.environment import SettingsError, complaints
from server.flags import parse_settings, suggestion
from server.logs import configure_logs
from server.settings import (
    KNOWN,
    CheckSettings,
    QuantizeSettings,
    RaySettings,
    Settings,
)
from worker.api import TokenwellError

log = logging.getLogger(__name__)

_COMMANDS: dict[str, tuple[type[Settings], str]] = {
    "serve": (Settings, "Stream tokens from a Hugging Face causal language model."),
    "check": (CheckSettings, "Load a model, run the start-up checks, and report."),
    "quantize": (QuantizeSettings, "Write an NF4 checkpoint that is rounded with care."),
    "ray": (RaySettings, "Serve several replicas on Ray Serve."),
}
_EPILOG = (
    f"Commands: {', '.join(_COMMANDS)}. Every flag is also a variable, such as "
    "TOKENWELL_MODEL_PATH, and a line of a .env file."
)


def main(arguments: list[str] | None = None) -> NoReturn:
    arguments = sys.argv[1:] if arguments is None else list(arguments)
    command = arguments.pop(0) if arguments and not arguments[0].startswith("-") else "serve"
    try:
        if command not in _COMMANDS:
            model = f" To serve a model, use `tokenwell serve {command}`."
            advice = model if {*"/\\."} & {*command} else suggestion(command, _COMMANDS)
            raise SettingsError(f"There is no command {command}.{advice}")
        cls, description = _COMMANDS[command]
        usage = f"tokenwell {command} [MODEL] [flags]"
        parser = argparse.ArgumentParser("tokenwell", usage, description, _EPILOG)
        status = _run(parse_settings(cls, arguments, parser))
    except TokenwellError as error:
        print(f"tokenwell: {error}", file=sys.stderr)
        status = 2 if isinstance(error, SettingsError) else 1
    _exit(status)


def _run(settings: Settings) -> int:
    configure_logs(settings.log_format, settings.log_level)
    log.info("Tokenwell %s is starting", VERSION)
    for complaint in complaints(os.environ, KNOWN):
        log.warning(complaint)
    export_dotenv(os.environ)
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    if isinstance(settings, RaySettings):
        from server.commands.ray.command import run_on_ray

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
