"""This module turns the settings into command-line flags, and explains a flag that is unknown."""

import argparse
import difflib
from collections.abc import Iterable
from typing import TypeVar

from pydantic import ValidationError
from pydantic.fields import FieldInfo

from server import VERSION
from server.environment import VARIABLE_PREFIX, SettingsError
from server.settings import QuantizeSettings, Settings
from worker.api import first_validation_error, format_size

SettingsT = TypeVar("SettingsT", bound=Settings)

# --help lists the settings that all commands share in these groups, and in this order.
_HELP_GROUPS = {
    "Model": (
        "model_path",
        "revision",
        "tokenizer",
        "lora",
        "lora_dir",
        "task",
        "pooling",
        "dtype",
        "calibrate",
        "bits",
        "head_bits",
        "device",
        "trust_remote_code",
        "max_model_len",
        "chat_template",
        "allow_control_tokens",
    ),
    "Images": ("max_images", "max_image_size", "max_image_pixels", "image_hosts"),
    "Several models": ("more_models", "models_config"),
    "Server": (
        "host",
        "port",
        "served_model_name",
        "api_key",
        "cors_origins",
        "keep_alive",
        "max_stream_delay",
        "client_timeout",
        "step_timeout",
        "shutdown_grace",
    ),
    "Memory and speed": (
        "max_memory",
        "gpu_memory_utilization",
        "kv_cache_size",
        "kv_cache_dtype",
        "max_batch_size",
        "max_step_tokens",
        "max_pause",
        "speculation",
        "draft_model",
        "mtp",
        "threads",
        "runner",
        "kernels",
    ),
    "Start-up": ("startup_checks", "disk_cache", "disk_cache_dir", "disk_cache_size"),
    "Limits": (
        "max_queue",
        "max_body_size",
        "max_json_depth",
        "max_json_values",
        "max_messages",
        "max_tokenize_size",
        "max_reply_tokens",
        "max_sequences",
        "max_inputs",
        "max_stop_strings",
        "max_stop_length",
        "max_schema_size",
    ),
    "Logs": ("log_format", "log_level"),
}
# --help shows these placeholders for the settings' values. For any other setting it shows N.
_SETTINGS_BY_METAVAR = {
    "ADDRESS": ("host", "ray_address"),
    "DEVICE": ("device",),
    "FILE": ("input", "models_config", "chat_template", "calibration_file"),
    "PATH": ("output",),
    "FOLDER": ("lora_dir", "disk_cache_dir"),
    "KEY": ("api_key",),
    "LIST": ("image_hosts", "cors_origins", "more_models"),
    "MODEL": ("model_path", "tokenizer", "draft_model"),
    "NAME": (
        "task",
        "pooling",
        "revision",
        "served_model_name",
        "runner",
        "kernels",
        "log_format",
        "log_level",
    ),
    "NAME=PATH": ("lora",),
    "SECONDS": (
        "keep_alive",
        "max_stream_delay",
        "client_timeout",
        "step_timeout",
        "shutdown_grace",
        "max_pause",
        "scale_down_delay",
    ),
    "SHARE": ("gpu_memory_utilization",),
    "SIZE": (
        "max_memory",
        "kv_cache_size",
        "disk_cache_size",
        "max_body_size",
        "max_image_size",
        "max_tokenize_size",
        "max_schema_size",
    ),
    "TYPE": ("dtype", "kv_cache_dtype"),
}
# `quantize` accepts all the shared settings, but its --help shows only these, which it uses.
_SHOWN_FOR_QUANTIZE = {
    "model_path",
    "revision",
    "tokenizer",
    "trust_remote_code",
    "bits",
    "head_bits",
    "threads",
    "log_level",
}
# vLLM, llama.cpp and TGI have these names for our flags. Ours is suggested, but theirs is not
# accepted, because the meanings differ a little.
_OTHER_SERVERS_FLAGS = {
    "--model-path": ("-m", "-hf", "--model-id"),
    "--dtype": ("--quantization", "--quantize", "--load-in-4bit"),
    "--max-model-len": ("-c", "--ctx-size", "--max-total-tokens"),
    "--max-batch-size": ("-np", "--parallel", "--max-num-seqs", "--max-concurrent-requests"),
    "--max-step-tokens": ("-ub", "--max-num-batched-tokens", "--max-batch-prefill-tokens"),
    "--device": ("-ngl", "--n-gpu-layers", "--tensor-parallel-size", "--num-shard"),
    "--lora": ("--lora-modules", "--enable-lora", "--lora-adapters"),
    "--draft-model": ("-md", "--model-draft", "--speculative-config"),
    "--served-model-name": ("--alias",),
    "--host": ("--hostname",),
    "--threads": ("-t",),
}
# Other servers need these flags, and the value says why Tokenwell does not.
_UNNEEDED_FLAGS = {
    (
        "--enable-auto-tool-choice",
        "--tool-call-parser",
        "--reasoning-parser",
        "--enable-reasoning",
        "--reasoning-format",
    ): "tool calls and reasoning are read in the chat template's own format",
    ("--jinja",): "the checkpoint's chat template is always used",
    ("--enable-prefix-caching",): "prefix caching is on for every model that allows it",
    ("--enable-chunked-prefill",): "chunked prefill is on for every model that allows it",
    ("-cb", "--cont-batching"): "continuous batching is on for every model that allows it",
    ("--metrics",): "/metrics is always served",
}


def parse_settings(
    settings_class: type[SettingsT], arguments: list[str], parser: argparse.ArgumentParser
) -> SettingsT:
    """Add the class's flags to the parser, and return the settings that the arguments give."""
    _add_flags(settings_class, parser)
    namespace, leftovers = parser.parse_known_args([_with_dashes(word) for word in arguments])
    for word in leftovers:
        if word.startswith("-"):
            raise SettingsError(_unknown_flag_message(word.partition("=")[0], parser))

    values = vars(namespace)
    # argparse takes only the first run of words that are no flags.
    positional_models = [*values.pop("model"), *leftovers]
    if positional_models and "model_path" in values:
        raise SettingsError("Give one model. Any other value goes after its flag.")
    if positional_models:
        values["model_path"] = positional_models[0]
    if positional_models[1:]:
        values["more_models"] = positional_models[1:]
    if "lora" in values:
        values["lora"] = ",".join(values["lora"])
    for name, value in values.items():
        if value == "null":  # This lets a flag unset what a variable has set.
            values[name] = None

    try:
        return settings_class(**values)
    except ValidationError as error:
        name, message = first_validation_error(error)
        variable = VARIABLE_PREFIX + name.upper()
        raise SettingsError(f"{_flag_for(name)} ({variable}): {message}.") from None


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Return a sentence, with a space before it, that suggests the choice nearest to `word`."""
    if matches := difflib.get_close_matches(word, list(choices), n=1, cutoff=0.7):
        return f" Did you mean {matches[0]}?"
    return " --help lists them."


def _unknown_flag_message(flag: str, parser: argparse.ArgumentParser) -> str:
    for flags, reason in _UNNEEDED_FLAGS.items():
        if flag in flags:
            return f"{flag} is not needed, so leave it out: {reason}."

    intended_flag = flag
    for our_flag, their_flags in _OTHER_SERVERS_FLAGS.items():
        if flag in their_flags:
            intended_flag = our_flag
    known_flags: list[str] = []
    for action in parser._actions:  # noqa: SLF001
        known_flags.extend(action.option_strings)
    return f"There is no flag {flag}.{did_you_mean(intended_flag, known_flags)}"


def _add_flags(settings_class: type[Settings], parser: argparse.ArgumentParser) -> None:
    """Add a flag for each setting. The command's own flags come first in --help."""
    parser.add_argument(
        "model", nargs="*", metavar="MODEL", help="Short for --model-path and --more-models."
    )
    parser.add_argument("--version", action="version", version=f"tokenwell {VERSION}")

    fields = settings_class.model_fields
    command_settings = [name for name in fields if name not in Settings.model_fields]
    for title, names in {"This command": command_settings, **_HELP_GROUPS}.items():
        group = parser.add_argument_group(title)  # --help leaves out a group that shows nothing.
        for name in names:
            field = fields[name]
            help_text = _help_text(name, field)
            is_used = name in command_settings or name in _SHOWN_FOR_QUANTIZE
            if settings_class is QuantizeSettings and not is_used:
                help_text = argparse.SUPPRESS

            # An omitted flag must not override its environment variable, so it has no default.
            flag = _flag_for(field.alias or name)
            if field.annotation is bool:
                group.add_argument(
                    flag,
                    action=argparse.BooleanOptionalAction,
                    default=argparse.SUPPRESS,
                    help=help_text,
                )
            else:
                group.add_argument(
                    flag,
                    action="append" if name == "lora" else "store",
                    default=argparse.SUPPRESS,
                    metavar=_metavar(name),
                    help=help_text,
                )


def _metavar(name: str) -> str:
    for metavar, names in _SETTINGS_BY_METAVAR.items():
        if name in names:
            return metavar
    return "N"


def _help_text(name: str, field: FieldInfo) -> str:
    """Return the setting's description, followed by its default if it has one."""
    default = None if field.is_required() else field.default
    if isinstance(default, bool):
        default = "on" if default else "off"
    elif default and _metavar(name) == "SIZE":
        default = format_size(default).replace(".0 ", "")  # "8.0 MB" becomes "8MB".
    if not default:
        return str(field.description)
    return f"{field.description} Default: {default}."


def _flag_for(setting_name: str) -> str:
    return "--" + setting_name.replace("_", "-")


def _with_dashes(word: str) -> str:
    """Return `--model_path=a_b` as `--model-path=a_b`, and any word that is no flag unchanged."""
    if not word.startswith("--"):
        return word
    flag, equals, value = word.partition("=")
    return flag.replace("_", "-") + equals + value
