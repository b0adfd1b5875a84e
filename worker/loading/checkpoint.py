"""Finding a checkpoint's files: the small ones first, so that mistakes show before a download."""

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

from worker.errors import LoadError, summary
from worker.loading.format_hints import GGUF, what_is_there
from worker.loading.hub import Repository, download, main_snapshot

log = logging.getLogger(__name__)

_PATIENCE, _PATIENCE_IF_CACHED = 30, 5  # seconds for the hub's first answer
_SMALL = 100_000_000  # bytes; no tokenizer has a larger file
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")


@dataclass(frozen=True)
class Checkpoint:
    name: str
    folder: Path
    commit: str | None = None  # for a hub id
    for_adapter: bool = False  # its adapter's weights are wanted, whatever else it holds

    @classmethod
    def find(cls, name: str, revision: str | None = None, weights: bool = True) -> "Checkpoint":
        path = Path(name).expanduser()
        if path.is_dir():
            return cls(name, (main_snapshot(path) or path).resolve())
        if path.suffix.lower() == ".gguf":
            raise LoadError(f"{name} is in {GGUF}")
        if path.exists():
            raise LoadError(f"{name} is a file: give the folder that holds config.json.")
        try:
            repository = Repository(name, revision)
            cached = [cls(name, folder, folder.name) for folder in repository.cached()]
        except HFValidationError as error:
            raise _not_provided(name, revision, error) from None
        whole = next((checkpoint for checkpoint in cached if checkpoint._is_whole()), None)
        try:
            folder = repository.fetch_small_files(_PATIENCE_IF_CACHED if cached else _PATIENCE)
            newest = cls(name, folder, folder.name)
            if whole and weights:  # an update counts only once all of it is here
                newest.fetch_weights()
        except Exception as error:
            if not cached or isinstance(error, RevisionNotFoundError):
                raise _not_provided(name, revision, error) from error
            last = whole or cached[0]
            log.warning("Using the cached %s at %s: %s", name, last.commit, summary(error))
            return last
        repository.remember(folder.name)
        return newest

    @classmethod
    def require(cls, name: str, revision: str | None = None) -> None:
        """Raise as `find` would, but without asking the hub about a model that is in its cache."""
        with contextlib.suppress(HFValidationError):  # so it is a path, or a mistake
            if Repository(name, revision).cached():
                return
        cls.find(name, revision)

    def read_json(self, file: str) -> dict[str, Any]:
        """The file's object, or an empty one if there is no such file."""
        path = self.folder / file
        if not path.is_file():
            return {}
        try:
            values = json.loads(require_content(path).read_bytes())
        except ValueError as error:
            raise LoadError(f"{file} of {self.name} is not valid JSON: {error}.") from None
        if not isinstance(values, dict):
            raise LoadError(f"{file} of {self.name} is not a JSON object.")
        return values

    @cached_property
    def small_files(self) -> Path:
        """The folder for transformers to read: a copy, if it would not take some file as saved."""
        files = [f for f in self.folder.glob("[!.]*") if f.is_file() and f.stat().st_size < _SMALL]
        texts = {f: f.read_bytes() for f in files if f.suffix in (".json", ".jinja")}
        marked = {f: data for f, data in texts.items() if json.detect_encoding(data) != "utf-8"}
        if not marked:
            return self.folder
        copy = Path(tempfile.mkdtemp(prefix="tokenwell-"))
        weakref.finalize(self, shutil.rmtree, copy, ignore_errors=True)
        for file in files:
            shutil.copyfile(file, copy / file.name)
        if (more := self.folder / "additional_chat_templates").is_dir():
            shutil.copytree(more, copy / more.name)
        for file, data in marked.items():
            (copy / file.name).write_bytes(
                data.decode(json.detect_encoding(data), "replace").encode()
            )
        return copy

    @property
    def is_adapter(self) -> bool:
        """Beside a whole model's weights, an adapter's files are taken for leftovers."""
        is_whole = any(self._shards(name) or not self._absent([name]) for name in _WEIGHTS)
        return not is_whole and not self._absent(["adapter_config.json"])

    def as_adapter(self) -> "Checkpoint":
        return replace(self, for_adapter=True)

    def lacking(self, problem: str) -> LoadError:
        return LoadError(f"{self.name} {problem}.{what_is_there(self.name, self.folder)}")

    def fetch_weights(self) -> list[Path]:
        """Download the weights if need be, in one format only."""
        files = self._weight_files()
        if self.commit and self._absent(files):
            try:
                for files in self._weight_sets():
                    with contextlib.suppress(RemoteEntryNotFoundError):
                        download(self.name, self.commit, self._absent(files))
                        break
            except Exception as error:
                raise LoadError(
                    f"The hub did not provide the weights of {self.name} ({summary(error)})."
                ) from error
            files = self._weight_files()
        if absent := self._absent(files):
            wanted = " or ".join(self._names[:2]) if absent[0] in self._names else absent[0]
            raise self.lacking(f"lacks its weights: there is no {wanted}")
        return [require_content(self.folder / file) for file in files]

    @property
    def _names(self) -> tuple[str, ...]:
        if self.for_adapter or self.is_adapter:
            return _ADAPTER_WEIGHTS
        if not (gptq := self.read_json("quantize_config.json")):
            return _WEIGHTS
        usual = f"gptq_model-{gptq.get('bits')}bit-{gptq.get('group_size')}g"
        return (*_WEIGHTS, f"{gptq.get('model_file_base_name') or usual}.safetensors")

    def _weight_sets(self) -> list[list[str]]:
        """The files of each format, the preferred one first."""
        return [self._shards(name) or [name] for name in self._names]

    def _shards(self, name: str) -> list[str]:
        """By the index or, where that was left behind, by their numbers."""
        if listed := self.read_json(f"{name}.index.json").get("weight_map"):
            return sorted(set(listed.values()))
        stem, _, suffix = name.rpartition(".")
        found = (re.search(r"-of-(\d+)", f.name) for f in self.folder.glob(f"{stem}-*.{suffix}"))
        total = next((match[1] for match in found if match and self._absent([name])), "0")
        return [f"{stem}-{n + 1:05}-of-{total}.{suffix}" for n in range(int(total))]

    def _weight_files(self) -> list[str]:
        """A format that is all here, or else one that has shards."""
        sets = self._weight_sets()
        here = [files for files in sets if not self._absent(files)]
        return (here or [files for files in sets if files[0] not in self._names] or sets)[0]

    def _absent(self, files: list[str]) -> list[str]:
        return [file for file in files if not (self.folder / file).is_file()]

    def _is_whole(self) -> bool:
        return not self._absent([*["config.json"] * (not self.is_adapter), *self._weight_files()])


def require_content(path: Path) -> Path:
    with path.open("rb") as file:
        if file.read(24) == b"version https://git-lfs.":
            raise LoadError(f"{path.name} is only a Git LFS pointer: run `git lfs pull` there.")
    return path


def _not_provided(name: str, revision: str | None, error: Exception) -> LoadError:
    if isinstance(error, HFValidationError):
        problem = f"There is no folder {name}, and that is not a hub id either."
        if re.fullmatch(r"[\w./-]{2,}:[\w.-]+", name):
            problem += " It looks like an Ollama name: give the Hugging Face id, as OWNER/MODEL."
        return LoadError(problem)
    if isinstance(error, RevisionNotFoundError):
        return LoadError(f"{name} has no revision {revision}.")
    if isinstance(error, GatedRepoError):
        return LoadError(f"{name} is gated: accept its terms, and set HF_TOKEN.")
    wanted = f"its revision {revision}" if revision else "it"
    return LoadError(
        f"There is no folder {name}, and the hub did not provide {wanted}: check the spelling, "
        f"the network and HF_TOKEN ({summary(error)})."
    )
