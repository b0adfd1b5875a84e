"""This module finds a checkpoint's files, in a folder or on the hub.

The small files come first, so that a mistake shows before the weights are downloaded.
"""

import contextlib
import json
import logging
import re
import shutil
import tempfile
import weakref
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from huggingface_hub.errors import (
    GatedRepoError,
    HFValidationError,
    RemoteEntryNotFoundError,
    RevisionNotFoundError,
)

from worker.errors import LoadError, summarize_error
from worker.loading.format_hints import hint_for_folder
from worker.loading.gguf.files import GgufModel, list_of_files, model_files, open_model
from worker.loading.gguf.header import has_magic
from worker.loading.gguf.hub import TAGGED_NAME, fetch_model, find_cached
from worker.loading.hub import (
    HUB_TIMEOUT,
    HUB_TIMEOUT_IF_CACHED,
    Repository,
    download,
    main_snapshot,
)

log = logging.getLogger(__name__)

_MAX_SMALL_FILE_BYTES = 100_000_000  # No tokenizer has a larger file.
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_ADAPTER_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_GIT_LFS_POINTER_START = b"version https://git-lfs."
_SHARD_COUNT = re.compile(r"-of-(\d+)")  # An example is model-00001-of-00004.safetensors.
_OLLAMA_NAME = re.compile(r"[\w./-]{2,}:[\w.-]+")  # An example is llama3.2:3b.


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint is a folder with a model, an adapter or a tokenizer in Hugging Face's format.

    It may also be a GGUF model. `folder` is then that model's first file, and so holds no others.
    """

    name: str  # This is the hub id or the path, as the user gave it.
    folder: Path
    commit: str | None = None  # Only a checkpoint from the hub has one.
    for_adapter: bool = False  # The adapter's weights are wanted, whatever else the folder holds.
    gguf: GgufModel | None = None

    @classmethod
    def find(cls, name: str, revision: str | None = None, weights: bool = True) -> "Checkpoint":
        """Return the checkpoint at a path or a hub id, with its small files on disk.

        With `weights` false, a newer commit replaces the cached one without fetching its weights.
        """
        path = Path(name).expanduser()
        if path.is_dir():
            folder = (main_snapshot(path) or path).resolve()
            gguf_file = _only_gguf_file(name, folder) if weights else None
            return cls._of_gguf(name, gguf_file) if gguf_file else cls(name, folder)
        if has_magic(path) or (path.exists() and path.suffix.lower() == ".gguf"):
            require_not_lfs_pointer(path)
            return cls._of_gguf(name, path.absolute())  # A link's target has another name.
        if path.exists():
            raise LoadError(f"{name} is a file: give the folder that holds config.json.")
        if tagged := TAGGED_NAME.fullmatch(name):
            try:
                file, commit = fetch_model(tagged["id"], tagged["tag"], revision)
            except LoadError:
                raise
            except Exception as error:
                raise _not_found_error(name, revision, error) from error
            return cls._of_gguf(name, file, commit)
        if path.suffix.lower() == ".gguf":
            raise LoadError(f"There is no file {name}. On the hub, name one as OWNER/MODEL:Q4_K_M.")
        return cls._find_on_hub(name, revision, needs_weights=weights)

    @classmethod
    def _of_gguf(cls, name: str, file: Path, commit: str | None = None) -> "Checkpoint":
        model = open_model(file)
        return cls(name, model.path, commit, gguf=model)

    @classmethod
    def _find_on_hub(cls, name: str, revision: str | None, *, needs_weights: bool) -> "Checkpoint":
        """Return the newest commit, or a cached one if the hub does not provide that."""
        try:
            repository = Repository(name, revision)
            snapshots = repository.cached_snapshots()
        except HFValidationError as error:
            raise _not_found_error(name, revision, error) from None
        cached = [cls(name, folder, commit=folder.name) for folder in snapshots]
        complete = next(filter(cls._is_complete, cached), None)
        timeout = HUB_TIMEOUT_IF_CACHED if cached else HUB_TIMEOUT
        try:
            commit, files = repository.list_files(timeout)
            if needs_weights:
                _require_not_only_gguf(name, files)
            folder = repository.fetch_small_files(commit, files)
            newest = cls(name, folder, commit=folder.name)
            if complete and needs_weights:
                newest.fetch_weights()  # An update counts only once all of it is on disk.
        except Exception as error:
            if isinstance(error, LoadError) and not complete:
                raise
            if not cached or isinstance(error, RevisionNotFoundError):
                raise _not_found_error(name, revision, error) from error
            fallback = complete or cached[0]
            log.warning(
                "Using the cached %s at %s: %s", name, fallback.commit, summarize_error(error)
            )
            return fallback
        repository.remember(folder.name)
        return newest

    @classmethod
    def require(cls, name: str, revision: str | None = None) -> None:
        """Raise as `find` would, but without asking the hub about a model that is in its cache."""
        with contextlib.suppress(HFValidationError):  # The name is a path, or a mistake.
            if tagged := TAGGED_NAME.fullmatch(name):
                if find_cached(Repository(tagged["id"], revision), tagged["tag"]):
                    return
            elif Repository(name, revision).cached_snapshots():
                return
        cls.find(name, revision)

    def read_json(self, file: str) -> dict[str, Any]:
        """Return the object in a JSON file, or an empty one if there is no such file."""
        values = self.read_json_value(file, default={})
        if not isinstance(values, dict):
            raise LoadError(f"{file} of {self.name} is not a JSON object.")
        return values

    def read_json_value(self, file: str, default: object) -> object:
        """Return whatever a JSON file holds, or `default` if there is no such file."""
        path = self.folder / file
        if not path.is_file():
            return default
        require_not_lfs_pointer(path)
        try:
            return json.loads(path.read_bytes())
        except ValueError as error:
            raise LoadError(f"{file} of {self.name} is not valid JSON: {error}.") from None

    @cached_property
    def utf8_folder(self) -> Path:
        """Return the folder from which transformers can read the config and the tokenizer.

        transformers reads only plain UTF-8. If a file has a byte order mark or another encoding,
        the folder is a temporary copy in which that file has been converted.
        """
        files = []
        for file in self.folder.glob("[!.]*"):
            if file.is_file() and file.stat().st_size < _MAX_SMALL_FILE_BYTES:
                files.append(file)
        converted = _convert_to_utf8(files)
        if not converted:
            return self.folder

        copy = Path(tempfile.mkdtemp(prefix="tokenwell-"))
        weakref.finalize(self, shutil.rmtree, copy, ignore_errors=True)
        for file in files:
            shutil.copyfile(file, copy / file.name)
        templates = self.folder / "additional_chat_templates"
        if templates.is_dir():
            shutil.copytree(templates, copy / templates.name)
        for name, content in converted.items():
            (copy / name).write_bytes(content)
        return copy

    @property
    def is_adapter(self) -> bool:
        """True if the folder holds an adapter. Beside a whole model, it does not count."""
        for name in _WEIGHT_FILES:
            if self._shards_of(name) or self._has(name):
                return False
        return self._has("adapter_config.json")

    def as_adapter(self) -> "Checkpoint":
        """Return this checkpoint with its adapter's weights chosen, even beside a whole model."""
        return replace(self, for_adapter=True)

    def missing_file_error(self, problem: str) -> LoadError:
        """Return the error for a missing file, with a hint from what the folder does hold."""
        message = f"{self.name} {problem}."
        hint = hint_for_folder(self.folder)
        return LoadError(f"{message} {hint}" if hint else message)

    def fetch_weights(self) -> list[Path]:
        """Return the files of the weights. If need be, download them in one file format only."""
        if self.commit and self._missing(self._weight_files()):
            self._download_weights(self.commit)
        files = self._weight_files()
        missing = self._missing(files)
        if missing:
            usual_names = self._weight_file_names()
            wanted = " or ".join(usual_names[:2]) if missing[0] in usual_names else missing[0]
            raise self.missing_file_error(f"lacks its weights: there is no {wanted}")
        paths = [self.folder / file for file in files]
        for path in paths:
            require_not_lfs_pointer(path)
        return paths

    def _download_weights(self, commit: str) -> None:
        """Download the first file format that the hub has."""
        try:
            for files in self._files_of_each_format():
                with contextlib.suppress(RemoteEntryNotFoundError):
                    download(self.name, commit, self._missing(files))
                    return
        except Exception as error:
            raise LoadError(
                f"The hub did not provide the weights of {self.name} ({summarize_error(error)})."
            ) from error

    def _weight_file_names(self) -> tuple[str, ...]:
        """Return the names that unsharded weights may have, with the preferred one first."""
        if self.for_adapter or self.is_adapter:
            return _ADAPTER_WEIGHT_FILES
        gptq = self.read_json("quantize_config.json")
        if not gptq:
            return _WEIGHT_FILES
        default_stem = f"gptq_model-{gptq.get('bits')}bit-{gptq.get('group_size')}g"
        stem = gptq.get("model_file_base_name") or default_stem
        return (*_WEIGHT_FILES, f"{stem}.safetensors")

    def _files_of_each_format(self) -> list[list[str]]:
        """Return the list of files for each file format, with the preferred format first."""
        return [self._shards_of(name) or [name] for name in self._weight_file_names()]

    def _shards_of(self, name: str) -> list[str]:
        """Return the shards of a weight file, from its index or else from the shards' numbers."""
        weight_map = self.read_json(f"{name}.index.json").get("weight_map")
        if weight_map:
            return sorted(set(weight_map.values()))
        if self._has(name):
            return []
        stem, _, suffix = name.rpartition(".")
        for file in self.folder.glob(f"{stem}-*.{suffix}"):
            match = _SHARD_COUNT.search(file.name)
            if match:
                count = match[1]
                return [f"{stem}-{n:05}-of-{count}.{suffix}" for n in range(1, int(count) + 1)]
        return []

    def _weight_files(self) -> list[str]:
        """Return the files of the first format that is complete, or else of one that is sharded."""
        formats = self._files_of_each_format()
        for files in formats:
            if not self._missing(files):
                return files
        for files in formats:
            if files[0] not in self._weight_file_names():
                return files
        return formats[0]

    def _has(self, file: str) -> bool:
        return (self.folder / file).is_file()

    def _missing(self, files: list[str]) -> list[str]:
        return [file for file in files if not self._has(file)]

    def _is_complete(self) -> bool:
        """True if the weights are on disk, and so is config.json unless this is an adapter."""
        has_config = self.is_adapter or self._has("config.json")
        return not self._missing(self._weight_files()) and has_config


def require_not_lfs_pointer(path: Path) -> None:
    """Raise LoadError if a file is the stub that `git clone` leaves without Git LFS."""
    with path.open("rb") as file:
        start = file.read(len(_GIT_LFS_POINTER_START))
    if start == _GIT_LFS_POINTER_START:
        raise LoadError(f"{path.name} is only a Git LFS pointer: run `git lfs pull` there.")


def _gguf_models_alone(files: list[str]) -> list[str]:
    """Return the GGUF models among some files, unless there are weights in another format too."""
    if any(file.endswith((".safetensors", ".bin")) for file in files):
        return []
    return model_files(files)


def _only_gguf_file(name: str, folder: Path) -> Path | None:
    """Return the GGUF model that a folder holds in place of a checkpoint, if it holds one."""
    models = _gguf_models_alone([file.name for file in folder.iterdir()])
    if len(models) > 1:
        raise LoadError(f"{name} holds several GGUF models. Give one: {list_of_files(models)}.")
    return folder / models[0] if models else None


def _require_not_only_gguf(name: str, files: list[str]) -> None:
    if models := _gguf_models_alone(files):
        raise LoadError(
            f"{name} holds GGUF files. Choose one by the end of its name, as in {name}:Q4_K_M. "
            f"It has {list_of_files(models)}."
        )


def _convert_to_utf8(files: list[Path]) -> dict[str, bytes]:
    """Return the content in UTF-8 of each JSON or Jinja file that has another encoding, by name."""
    converted = {}
    for file in files:
        if file.suffix not in (".json", ".jinja"):
            continue
        content = file.read_bytes()
        encoding = json.detect_encoding(content)
        if encoding != "utf-8":
            converted[file.name] = content.decode(encoding, "replace").encode()
    return converted


def _not_found_error(name: str, revision: str | None, error: Exception) -> LoadError:
    """Explain why a name is neither a folder nor something that the hub provides."""
    if isinstance(error, HFValidationError):
        message = f"There is no folder {name}, and that is not a hub id either."
        if _OLLAMA_NAME.fullmatch(name):
            message += " It looks like an Ollama name: give the Hugging Face id, as OWNER/MODEL, "
            message += "or the path that `ollama show --modelfile` prints after FROM."
        return LoadError(message)
    if isinstance(error, RevisionNotFoundError):
        return LoadError(f"{name} has no revision {revision}.")
    if isinstance(error, GatedRepoError):
        return LoadError(f"{name} is gated: accept its terms, and set HF_TOKEN.")
    wanted = f"its revision {revision}" if revision else "it"
    return LoadError(
        f"There is no folder {name}, and the hub did not provide {wanted}: check the spelling, "
        f"the network and HF_TOKEN ({summarize_error(error)})."
    )
