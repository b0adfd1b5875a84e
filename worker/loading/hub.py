"""The hub and its cache. A model that has served once keeps starting, whatever the hub does."""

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

_SMALL = ("*.json", "*.py", "*.txt", "*.model", "*.tiktoken", "*.jinja", "*.spm", "*vocab*")
_IN_FOLDERS = ("*.py", "additional_chat_templates/*")
# Without one of these a model may well load, and then stop or chat wrongly.
_VITAL = ("generation_config.json", "tokenizer_config.json", "chat_template.jinja")


class Repository:
    def __init__(self, name: str, revision: str | None) -> None:
        validate_repo_id(name)
        self._name = name
        self._revision = revision or constants.DEFAULT_REVISION
        self._root = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=name, repo_type="model"))
        self._ref = self._root / "refs" / self._revision

    def cached(self) -> list[Path]:
        """Snapshots of this revision, the likeliest first. Any may lack files."""
        snapshots = self._root / "snapshots"
        if not self._ref.is_file():
            return [path for path in [snapshots / self._revision] if path.is_dir()]
        found = [snapshots / self._ref.read_text().strip()]
        if self._revision == constants.DEFAULT_REVISION:
            # Other programs move the ref before they download, so an earlier one may be needed.
            named = {
                ref.read_text().strip() for ref in self._root.glob("refs/**/*") if ref.is_file()
            }
            unnamed = [path for path in snapshots.glob("*") if path.name not in named]
            found += sorted(unnamed, key=lambda path: -path.stat().st_mtime)
        return [path for path in found if path.is_dir() and not self._lacks_vital_file(path)]

    def fetch_small_files(self, seconds: float) -> Path:
        """The newest snapshot. `seconds` is how long the hub may take to say which that is."""
        info = HfApi().model_info(self._name, revision=self._revision, timeout=seconds)
        files = [sibling.rfilename for sibling in info.siblings or ()]
        wanted = [
            f for f in files if any(fnmatch(f, p) for p in (_IN_FOLDERS if "/" in f else _SMALL))
        ]
        if "adapter_config.json" in files:  # whether it is a leftover shows only beside these
            wanted += [f for f in ("model.safetensors", "pytorch_model.bin") if f in files][:1]
        download(self._name, str(info.sha), wanted)
        return self._root / "snapshots" / str(info.sha)

    def remember(self, commit: str) -> None:
        """Point the revision at a snapshot, for starts without the hub."""
        # A commit that was asked for gets a ref too, so that it never passes for an earlier main.
        ref = self._root / "refs" / "pinned" / commit if commit == self._revision else self._ref
        with contextlib.suppress(OSError):  # a read-only cache
            ref.parent.mkdir(parents=True, exist_ok=True)
            if not ref.is_file() or ref.read_text() != commit:
                ref.write_text(commit)

    def _lacks_vital_file(self, snapshot: Path) -> bool:
        try:
            listed = {
                file.path for file in get_cached_repo_tree(self._name, revision=snapshot.name)
            }
        except CachedRepoTreeNotFoundError:
            return False
        return any(name in listed and not (snapshot / name).is_file() for name in _VITAL)


def main_snapshot(folder: Path) -> Path | None:
    """Of one of the cache's `models--...` folders."""
    ref, all_of_them = folder / "refs" / "main", list(folder.glob("snapshots/*"))
    named = [s for s in all_of_them if ref.is_file() and s.name == ref.read_text().strip()]
    found = named or all_of_them
    return found[0] if len(found) == 1 and not (folder / "config.json").exists() else None


def download(name: str, commit: str, files: Iterable[str]) -> None:
    """By commit, which asks the hub nothing about files that are there, and moves no ref."""
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(partial(hf_hub_download, name, revision=commit), files))
