"""Finding a checkpoint's files: the small ones first, so that mistakes show before a download."""

import contextlib
import json
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub.errors import (
    GatedRepoError,
    HFValidationError,
    RemoteEntryNotFoundError,
    RevisionNotFoundError,
)

from worker.errors import LoadError, summary
from worker.loading.hub import Repository, download

log = logging.getLogger(__name__)

_PATIENCE, _PATIENCE_IF_CACHED = 30, 5  # seconds for the hub's first answer
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")


@dataclass(frozen=True)
class Checkpoint:
    name: str
    folder: Path
    commit: str | None = None  # for a hub id

    @classmethod
    def find(cls, name: str, revision: str | None = None) -> "Checkpoint":
        path = Path(name).expanduser()
        if path.is_dir():
            return cls(name, path.resolve())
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
            if whole:  # an update counts only once all of it is here
                newest.fetch_weights()
        except Exception as error:
            if not cached or isinstance(error, RevisionNotFoundError):
                raise _not_provided(name, revision, error) from error
            last = whole or cached[0]
            log.warning("Using the cached %s at %s: %s", name, last.commit, summary(error))
            return last
        repository.remember(folder.name)
        return newest

    def read_json(self, file: str) -> dict[str, Any]:
        """The file's object, or an empty one if there is no such file."""
        path = self.folder / file
        if not path.is_file():
            return {}
        try:
            values = json.loads(path.read_bytes())
        except ValueError as error:
            raise LoadError(f"{file} of {self.name} is not valid JSON: {error}.") from None
        if not isinstance(values, dict):
            raise LoadError(f"{file} of {self.name} is not a JSON object.")
        return values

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
            wanted = " or ".join(_WEIGHTS) if absent[0] in _WEIGHTS else absent[0]
            raise LoadError(f"{self.name} lacks its weights: there is no {wanted}.")
        return [_require_content(self.folder / file) for file in files]

    def _weight_sets(self) -> list[list[str]]:
        """The files of each format, the preferred one first."""
        maps = [self.read_json(f"{one}.index.json").get("weight_map", {}) for one in _WEIGHTS]
        return [sorted(set(m.values())) or [one] for m, one in zip(maps, _WEIGHTS, strict=True)]

    def _weight_files(self) -> list[str]:
        """A format that is all here, or else one that has an index."""
        sets = self._weight_sets()
        here = [files for files in sets if not self._absent(files)]
        return (here or [files for files in sets if files[0] not in _WEIGHTS] or sets)[0]

    def _absent(self, files: list[str]) -> list[str]:
        return [file for file in files if not (self.folder / file).is_file()]

    def _is_whole(self) -> bool:
        return not self._absent(["config.json", *self._weight_files()])


def _require_content(path: Path) -> Path:
    with path.open("rb") as file:
        if file.read(24) == b"version https://git-lfs.":
            raise LoadError(f"{path.name} is only a Git LFS pointer: run `git lfs pull` there.")
    return path


def _not_provided(name: str, revision: str | None, error: Exception) -> LoadError:
    if isinstance(error, HFValidationError):
        return LoadError(f"There is no folder {name}, and that is not a hub id either.")
    if isinstance(error, RevisionNotFoundError):
        return LoadError(f"{name} has no revision {revision}.")
    if isinstance(error, GatedRepoError):
        return LoadError(f"{name} is gated: accept its terms, and set HF_TOKEN.")
    wanted = f"its revision {revision}" if revision else "it"
    return LoadError(
        f"There is no folder {name}, and the hub did not provide {wanted}: check the spelling, "
        f"the network and HF_TOKEN ({summary(error)})."
    )
