"""Finding a checkpoint's files: the small ones first, so that mistakes show before a download."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.errors import GatedRepoError, HFValidationError, RevisionNotFoundError

from worker.errors import LoadError, summary

_SMALL_FILES = ["*.json", "*.py", "*.txt", "*.model", "*.tiktoken", "*.jinja", "*.spm", "*vocab*"]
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
        folder = _download(name, revision, _SMALL_FILES)
        return cls(name, folder, folder.name)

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
        missing: list[str] = []
        for single in _WEIGHTS:
            shards = self.read_json(f"{single}.index.json").get("weight_map", {}).values()
            files = sorted(set(shards)) or [single]
            absent = [file for file in files if not (self.folder / file).is_file()]
            if absent and self.commit:
                _download(self.name, self.commit, files)
                absent = [file for file in files if not (self.folder / file).is_file()]
            if not absent:
                return [_require_content(self.folder / file) for file in files]
            missing = missing or (absent if shards else [])
        wanted = missing[0] if missing else " or ".join(_WEIGHTS)
        raise LoadError(f"{self.name} lacks its weights: there is no {wanted}.")


def _require_content(path: Path) -> Path:
    with path.open("rb") as file:
        if file.read(24) == b"version https://git-lfs.":
            raise LoadError(f"{path.name} is only a Git LFS pointer: run `git lfs pull` there.")
    return path


def _download(name: str, revision: str | None, patterns: list[str]) -> Path:
    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns))
    except HFValidationError:
        raise LoadError(f"There is no folder {name}, and that is not a hub id either.") from None
    except RevisionNotFoundError:
        raise LoadError(f"{name} has no revision {revision}.") from None
    except GatedRepoError:
        raise LoadError(f"{name} is gated: accept its terms, and set HF_TOKEN.") from None
    except Exception as error:
        wanted = f"its revision {revision}" if revision else "it"
        raise LoadError(
            f"There is no folder {name}, and the hub did not provide {wanted}: check the spelling, "
            f"the network and HF_TOKEN ({summary(error)})."
        ) from error
