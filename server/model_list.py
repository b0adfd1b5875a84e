"""This module gives each of a server's models its own settings, from the flags or from a file."""

import tomllib
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from server.environment import SettingsError
from server.settings import Settings
from worker.api import WorkerOptions, first_validation_error

# All the models share these, so the file cannot set them.
_SHARED = {"max_memory", "gpu_memory_utilization", "threads"}
_CALIBRATION = ("calibrate", "bits", "head_bits")
_PER_MODEL = {*WorkerOptions.model_fields, "served_model_name", *_CALIBRATION} - _SHARED
# These flags describe one model, and so apply only to the first. Any other applies to all.
_FIRST_MODEL_ONLY = {
    *("model_path", "revision", "tokenizer", "served_model_name", "task", "pooling"),
    *("lora", "lora_dir", "draft_model", "chat_template", "max_model_len", "kv_cache_size"),
    *_CALIBRATION,
}
_SHORT_KEYS = {"path": "model_path", "name": "served_model_name"}


def settings_of_each_model(settings: Settings) -> list[Settings]:
    """Return settings for each model, in the order in which the user has listed them."""
    if settings.models_config is None:
        entries: list[dict[str, Any]] = [{"model_path": path} for path in settings.more_models]
        models = [settings]
    else:
        entries = _read_config(settings.models_config)
        models = []
        if given := sorted(settings.model_fields_set & {*_FIRST_MODEL_ONLY, "more_models"}):
            flag = given[0].replace("_", "-")
            raise SettingsError(f"With --models-config, each model and its {flag} go in that file.")

    common = settings.model_dump(exclude=_FIRST_MODEL_ONLY, include=set(Settings.model_fields))
    defaults = {name: Settings.model_fields[name].default for name in _FIRST_MODEL_ONLY}
    for entry in entries:
        try:
            models.append(Settings(**defaults | common | entry))
        except ValidationError as error:
            key, message = first_validation_error(error)
            raise SettingsError(f"{key} of the model {entry['model_path']}: {message}.") from None
    _require_distinct_names(models)
    return models


def _read_config(path: Path) -> list[dict[str, Any]]:
    try:
        document = tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise SettingsError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise SettingsError(f"{path} is not in UTF-8, as TOML must be.") from None
    except tomllib.TOMLDecodeError as error:
        raise SettingsError(f"{path} is not valid TOML: {error}.") from None
    tables = document.get("model")
    is_list_of_tables = isinstance(tables, list) and all(isinstance(each, dict) for each in tables)
    if list(document) != ["model"] or not tables or not is_list_of_tables:
        raise SettingsError(f"{path} must hold a [[model]] table for each model, and nothing else.")
    return [_read_entry(path, table) for table in tables]


def _read_entry(path: Path, table: dict[str, Any]) -> dict[str, Any]:
    entry = {}
    for key, value in table.items():
        name = key.lstrip("-").replace("-", "_")
        name = _SHORT_KEYS.get(name, name)
        if name not in _PER_MODEL:
            is_flag = name in Settings.model_fields
            reason = (
                "it is for the whole server, so give it as a flag"
                if is_flag
                else "there is no such flag"
            )
            raise SettingsError(f"A model in {path} has the key {key}, but {reason}.")
        entry[name] = value
    if "model_path" not in entry:
        raise SettingsError(f"A model in {path} has no path.")
    return entry


def _require_distinct_names(models: list[Settings]) -> None:
    seen = set()
    for model in models:
        for name in (model.model_name, *(adapter.partition("=")[0] for adapter in model.lora)):
            if name in seen:
                raise SettingsError(
                    f"Two models have the name {name}. --models-config can name them."
                )
            seen.add(name)
