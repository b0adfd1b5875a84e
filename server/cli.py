"""This is the entry point of `tokenwell`, which runs a command. The default one is `serve`."""

import argparse
import logging
import os
import signal
import sys
from dataclasses import dataclass
from typing import NoReturn

from server import VERSION
from server.env_file import export_dotenv
from server.environment import SettingsError, unused_variable_warnings
from server.flags import did_you_mean, parse_settings
from server.logs import configure_logs
from server.settings import (
    ALL_SETTING_NAMES,
    BatchSettings,
    CheckSettings,
    QuantizeSettings,
    RaySettings,
    Settings,
)
from worker.api import TokenwellError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Command:
    settings_class: type[Settings]
    description: str
    takes_several_models: bool = False


_COMMANDS = {
    "serve": _Command(Settings, "Stream tokens from a Hugging Face causal language model.", True),
    "check": _Command(CheckSettings, "Load a model, run the start-up checks, and report."),
    "quantize": _Command(QuantizeSettings, "Write a checkpoint with calibrated quantization."),
    "batch": _Command(BatchSettings, "Run a file of requests in OpenAI's batch format.", True),
    "ray": _Command(RaySettings, "Serve several replicas on Ray Serve."),
}
_EPILOG = (
    f"Commands: {', '.join(_COMMANDS)}. Every flag is also a variable, such as "
    "TOKENWELL_MODEL_PATH, and a line of a .env file."
)


def main(arguments: list[str] | None = None) -> NoReturn:
    """Run a command and exit. The status is 2 for a mistake in the settings, or 1 on failure."""
    if arguments is None:
        arguments = sys.argv[1:]
    try:
        status = _run_command(_parse_arguments(arguments))
    except TokenwellError as error:
        print(f"tokenwell: {error}", file=sys.stderr)
        status = 2 if isinstance(error, SettingsError) else 1
    _exit_now(status)


def _parse_arguments(arguments: list[str]) -> Settings:
    """Return the settings of the command that the arguments name. Their class tells which it is."""
    name = "serve"
    if arguments and not arguments[0].startswith("-"):
        name, *arguments = arguments
    if name not in _COMMANDS:
        raise SettingsError(f"There is no command {name}.{_advice_for_unknown_command(name)}")

    command = _COMMANDS[name]
    parser = argparse.ArgumentParser(
        prog="tokenwell",
        usage=f"tokenwell {name} [MODEL{' ...' if command.takes_several_models else ''}] [flags]",
        description=command.description,
        epilog=_EPILOG,
    )
    settings = parse_settings(command.settings_class, arguments, parser)
    if (settings.more_models or settings.models_config) and not command.takes_several_models:
        raise SettingsError(f"Give one model to {name}. Any other value goes after its flag.")
    return settings


def _advice_for_unknown_command(name: str) -> str:
    looks_like_model = "/" in name or "\\" in name or "." in name
    if looks_like_model:
        return f" To serve a model, use `tokenwell serve {name}`."
    return did_you_mean(name, _COMMANDS)


def _run_command(settings: Settings) -> int:
    """Run the command that these settings belong to, and return its exit status.

    A command's module is imported only here, so that --help and a mistyped flag are quick.
    """
    configure_logs(settings.log_format, settings.log_level)
    log.info("Tokenwell %s is starting", VERSION)
    for warning in unused_variable_warnings(os.environ, ALL_SETTING_NAMES):
        log.warning(warning)
    export_dotenv(os.environ)
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

    if isinstance(settings, RaySettings):
        from server.commands.ray.command import run_on_ray

        return run_on_ray(settings)
    if isinstance(settings, QuantizeSettings):
        from server.commands.quantize import quantize

        return quantize(settings)

    # There is no work to finish while the model loads, so a signal ends the process at once.
    # The server installs its own handlers when it starts.
    signal.signal(signal.SIGINT, lambda *_: _exit_now(128 + signal.SIGINT))
    signal.signal(signal.SIGTERM, lambda *_: _exit_now(0))
    if isinstance(settings, BatchSettings):
        from server.commands.batch import run_batch

        # A scheduler that stops the job must not take it for finished.
        signal.signal(signal.SIGTERM, lambda *_: _exit_now(128 + signal.SIGTERM))
        return run_batch(settings)
    if isinstance(settings, CheckSettings):
        from server.commands.check import check

        return check(settings)
    from server.commands.serve import serve

    return serve(settings)


def _exit_now(status: int) -> NoReturn:
    """Exit without joining threads: one that is loading or stuck in a step cannot be stopped."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except (OSError, RuntimeError):  # It is closed, or a signal interrupted a write to it.
            continue
    os._exit(status)
