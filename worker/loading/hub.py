"""This module talks to the Hugging Face Hub and reads its cache.

A model that has been served once must keep starting, whatever the hub does. In the cache, a
snapshot is the folder of one commit, and a ref is a file that names the commit of a revision.
"""

import contextlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch
from functools import partial
from pathlib import Path

from huggingface_hub import HfApi, constants, get_cached_repo_tree, hf_hub_download
from huggingface_hub.errors import CachedRepoTreeNotFoundError
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

# The hub may take so many seconds for its first answer.
HUB_TIMEOUT = 30
HUB_TIMEOUT_IF_CACHED = 5

_SMALL_FILE_PATTERNS = (
    "*.json",
    "*.py",
    "*.txt",
    "*.model",
    "*.tiktoken",
    "*.jinja",
    "*.spm",
    "*vocab*",
)
# sentence-transformers keeps each step of its pooling in a numbered folder, such as 1_Pooling.
_SMALL_FILE_PATTERNS_IN_SUBFOLDERS = ("*.py", "additional_chat_templates/*", "[1-9]_*/*")
# Without one of these files a model may well load, and then stop or chat wrongly.
_ESSENTIAL_FILES = ("generation_config.json", "tokenizer_config.json", "chat_template.jinja")
_DOWNLOAD_THREADS = 8


class Repository:
    """This is one revision of a model repository, on the hub and in the local cache."""

    def __init__(self, name: str, revision: str | None) -> None:
        validate_repo_id(name)
        self._name = name
        self._revision = revision or constants.DEFAULT_REVISION
        root = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=name, repo_type="model"))
        self._snapshots = root / "snapshots"
        self._refs = root / "refs"

    def snapshot(self, commit: str) -> Path:
        return self._snapshots / commit

    def cached_snapshots(self) -> list[Path]:
        """Return those of the candidate snapshots that have all their essential small files."""
        return list(filter(self._has_essential_files, self.candidate_snapshots()))

    def candidate_snapshots(self) -> list[Path]:
        """Return the snapshots that may be of this revision, the likeliest first.

        Any of them may lack files.
        """
        ref = self._refs / self._revision
        if not ref.is_file():  # The revision may be a commit itself.
            snapshot = self._snapshots / self._revision
            return [snapshot] if snapshot.is_dir() else []
        candidates = [self._snapshots / _read_ref(ref)]
        if self._revision == constants.DEFAULT_REVISION:
            # Other programs move the ref before they download, so an earlier commit may be needed.
            candidates += self._snapshots_without_ref()
        return [path for path in candidates if path.is_dir()]

    def list_files(self, timeout: float) -> tuple[str, list[str]]:
        """Return the newest commit and its files. The hub may take `timeout` seconds to answer."""
        info = HfApi().model_info(self._name, revision=self._revision, timeout=timeout)
        return str(info.sha), [sibling.rfilename for sibling in info.siblings or []]

    def fetch_small_files(self, commit: str, files: list[str]) -> Path:
        """Download the config, code and tokenizer among a commit's files. Return its snapshot."""
        wanted = list(filter(_is_small_file, files))
        if "adapter_config.json" in files:
            # Only the presence of a whole model's weights shows that the adapter is not to be used.
            for weights in ("model.safetensors", "pytorch_model.bin"):
                if weights in files:
                    wanted.append(weights)
                    break
        download(self._name, commit, wanted)
        return self._snapshots / commit

    def remember(self, commit: str) -> None:
        """Point the revision's ref at a commit, for later starts without the hub."""
        ref = self._refs / self._revision
        if commit == self._revision:
            # A pinned commit gets a ref too, so that it never passes for an earlier main.
            ref = self._refs / "pinned" / commit
        with contextlib.suppress(OSError):  # The cache may be read-only.
            ref.parent.mkdir(parents=True, exist_ok=True)
            if not ref.is_file() or ref.read_text() != commit:
                ref.write_text(commit)

    def _snapshots_without_ref(self) -> list[Path]:
        """Return the snapshots that no revision names, with the newest first."""
        named = {_read_ref(ref) for ref in self._refs.glob("**/*") if ref.is_file()}
        unnamed = [path for path in self._snapshots.glob("*") if path.name not in named]
        return sorted(unnamed, key=lambda path: path.stat().st_mtime, reverse=True)

    def _has_essential_files(self, snapshot: Path) -> bool:
        """True unless the cached listing of the commit has an essential file that is not here."""
        try:
            listing = list(get_cached_repo_tree(self._name, revision=snapshot.name))
        except CachedRepoTreeNotFoundError:
            return True
        for file in listing:
            if file.path in _ESSENTIAL_FILES and not (snapshot / file.path).is_file():
                return False
        return True


def main_snapshot(folder: Path) -> Path | None:
    """Return the snapshot to serve if `folder` is one of the cache's `models--...` folders."""
    if (folder / "config.json").exists():
        return None
    snapshots = list(folder.glob("snapshots/*"))
    ref = folder / "refs" / "main"
    for snapshot in snapshots:
        if ref.is_file() and snapshot.name == _read_ref(ref):
            return snapshot
    return snapshots[0] if len(snapshots) == 1 else None


def download(name: str, commit: str, files: Iterable[str]) -> None:
    """Download files into the cache.

    Naming a commit, and not a branch, moves no ref and asks the hub nothing about cached files.
    """
    with ThreadPoolExecutor(_DOWNLOAD_THREADS) as pool:
        list(pool.map(partial(hf_hub_download, name, revision=commit), files))


def _read_ref(ref: Path) -> str:
    return ref.read_text().strip()


def _is_small_file(path: str) -> bool:
    patterns = _SMALL_FILE_PATTERNS_IN_SUBFOLDERS if "/" in path else _SMALL_FILE_PATTERNS
    return any(fnmatch(path, pattern) for pattern in patterns)
