"""Settings as flags: what --help shows, and what is said of a flag that does not exist."""

import argparse
import difflib
from collections.abc import Iterable
from functools import cache
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic.fields import FieldInfo

from server import VERSION
from server.environment import PREFIX, SettingsError
from server.settings import QuantizeSettings, Settings
from worker.api import first_problem, format_size

S = TypeVar("S", bound=Settings)

# Each flag, and what its value is called if that is not N. A command's own flags come first.
_GROUPS = {
    "Model": "model_path=MODEL revision=NAME tokenizer=MODEL lora=NAME=PATH dtype=TYPE "
    "device=DEVICE trust_remote_code max_model_len chat_template=FILE allow_control_tokens",
    "Server": "host=ADDRESS port served_model_name=NAME api_key=KEY cors_origins=LIST "
    "keep_alive=SECONDS client_timeout=SECONDS step_timeout=SECONDS shutdown_grace=SECONDS",
    "Memory and speed": "max_memory=SIZE gpu_memory_utilization=SHARE kv_cache_size=SIZE "
    "max_batch_size max_step_tokens max_pause=SECONDS speculation draft_model=MODEL threads "
    "runner=NAME kernels=NAME startup_checks",
    "Limits": "max_queue max_body_size=SIZE max_json_depth max_json_values max_messages "
    "max_tokenize_size=SIZE max_reply_tokens max_sequences max_stop_strings max_stop_length "
    "max_schema_size=SIZE",
    "Logs": "log_format=NAME log_level=NAME",
    "": "output=FOLDER calibration_file=FILE ray_address=ADDRESS scale_down_delay=SECONDS",
}
_FOR_ROUNDING = {"model_path", "revision", "tokenizer", "trust_remote_code", "threads", "log_level"}
# What vLLM, llama.cpp and TGI call them. They are only suggested: the meanings differ a little.
_ELSEWHERE = {
    "--model-path": "-m -hf --model-id",
    "--dtype": "--quantization --quantize --load-in-4bit",
    "--max-model-len": "-c --ctx-size --max-total-tokens",
    "--max-batch-size": "-np --parallel --max-num-seqs --max-concurrent-requests",
    "--max-step-tokens": "-ub --max-num-batched-tokens --max-batch-prefill-tokens",
    "--device": "-ngl --n-gpu-layers --tensor-parallel-size --num-shard",
    "--lora": "--lora-modules --enable-lora --lora-adapters",
    "--draft-model": "-md --model-draft --speculative-config",
    "--served-model-name": "--alias",
    "--host": "--hostname",
    "--threads": "-t",
}
# Other servers need these, and the value says why Tokenwell does not.
_NOT_NEEDED = {
    "--enable-auto-tool-choice --tool-call-parser --reasoning-parser --enable-reasoning "
    "--reasoning-format": "tool calls and reasoning are read in the chat template's own format",
    "--jinja": "the checkpoint's chat template is always used",
    "--enable-prefix-caching": "prefix caching is on for every model that allows it",
    "--enable-chunked-prefill": "chunked prefill is on for every model that allows it",
    "-cb --cont-batching": "continuous batching is on for every model that allows it",
    "--metrics": "/metrics is always served",
}


def parse_settings(cls: type[S], arguments: list[str], parser: argparse.ArgumentParser) -> S:
    _add_flags(cls, parser)
    found, unknown = parser.parse_known_args(list(map(_with_dashes, arguments)))
    if flag := next((word.partition("=")[0] for word in unknown if word[:1] == "-"), None):
        known = [name for action in parser._actions for name in action.option_strings]  # noqa: SLF001
        raise SettingsError(_unknown_flag(flag, known))
    given: dict[str, Any] = vars(found)
    if unknown or (given.get("model") and "model_path" in given):
        raise SettingsError("Give one model. Any other value goes after its flag.")
    if model := given.pop("model", None):
        given["model_path"] = model
    if "lora" in given:
        given["lora"] = ",".join(given["lora"])
    try:
        return cls(**{name: None if value == "null" else value for name, value in given.items()})
    except ValidationError as error:
        field, message = first_problem(error)
        raise SettingsError(f"{_flag(field)} ({PREFIX}{field.upper()}): {message}.") from None


def suggestion(word: str, known: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(word, list(known), 1, 0.7)
    return f" Did you mean {nearest[0]}?" if nearest else " --help lists them."


def _unknown_flag(flag: str, known: list[str]) -> str:
    for flags, reason in _NOT_NEEDED.items():
        if flag in flags.split():
            return f"{flag} is not needed, so leave it out: {reason}."
    ours = next((ours for ours, theirs in _ELSEWHERE.items() if flag in theirs.split()), flag)
    return f"There is no flag {flag}.{suggestion(ours, known)}"


def _add_flags(cls: type[Settings], parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", metavar="MODEL", help="Short for --model-path MODEL.")
    parser.add_argument("--version", action="version", version=f"tokenwell {VERSION}")
    entries = [
        (title, *word.partition("=")) for title in _GROUPS for word in _GROUPS[title].split()
    ]
    places = {name: (title, value or "N") for title, name, _, value in entries}
    own = [name for name in cls.model_fields if name not in Settings.model_fields]
    group = cache(lambda title: parser.add_argument_group(title or "This command"))
    for name in dict.fromkeys([*own, *(name for name in places if name in cls.model_fields)]):
        field, (title, value) = cls.model_fields[name], places.get(name, ("", "N"))
        unused = cls is QuantizeSettings and name not in (*own, *_FOR_ROUNDING)
        options: dict[str, Any] = {"help": argparse.SUPPRESS if unused else _help(field, value)}
        if field.annotation is bool:
            options["action"] = argparse.BooleanOptionalAction
        else:
            options["metavar"] = value
            options["action"] = "append" if name == "lora" else "store"
        holder = parser if unused else group(title)
        holder.add_argument(_flag(field.alias or name), default=argparse.SUPPRESS, **options)


def _help(field: FieldInfo, value: str) -> str:
    default = None if field.is_required() else field.default
    if isinstance(default, bool):
        default = "on" if default else "off"
    elif default and value == "SIZE":
        default = format_size(default).replace(".0 ", "")
    return f"{field.description} Default: {default}." if default else str(field.description)


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _with_dashes(word: str) -> str:
    flag, equals, value = word.partition("=")
    return flag.replace("_", "-") + equals + value if word.startswith("--") else word
