"""This module finds a model's place in the disk cache, by the files that it is loaded from."""

from dataclasses import dataclass
from pathlib import Path

from worker.disk_cache.keys import files_identity, make_key, software_identity
from worker.disk_cache.store import DiskCache
from worker.loading.checkpoint import Checkpoint
from worker.loading.classes import ModelClasses
from worker.loading.gguf.files import shard_names
from worker.loading.plan import LoadPlan
from worker.options import WorkerOptions

MIN_CACHED_BYTES = 32 << 20  # A smaller model starts quickly without the cache.


@dataclass(frozen=True)
class ModelCache:
    """This is the part of the disk cache that belongs to one model, as it is being loaded."""

    store: DiskCache
    key: str

    def entry_name(self, kind: str, *dependencies: object) -> str:
        """Return the name of an entry that depends on the model, and on these values too."""
        return f"{make_key(self.key, *dependencies)}.{kind}"


def open_model_cache(
    classes: ModelClasses, plan: LoadPlan, options: WorkerOptions
) -> ModelCache | None:
    """Return the model's cache, or None if it is to have none."""
    store = DiskCache.from_options(options)
    if store is None or plan.weight_bytes < MIN_CACHED_BYTES:
        return None
    code_files = [file for folder in classes.code_folders for file in folder.rglob("*.py")]
    try:
        files = files_identity([*checkpoint_files(classes.checkpoint), *code_files])
    except OSError:  # A file has just been removed, or is a broken link.
        return None
    # What has been read so far may be from before such a change. A hub's snapshot only gains files.
    was_changed = any(file.changed_ns > classes.opened_at_ns for file in files)
    if was_changed and not classes.checkpoint.commit:
        return None
    model = (classes.model_class.__name__, classes.model_code is None, classes.is_mtp_layer)
    return ModelCache(store, make_key(software_identity(), files, model, plan.policy))


def checkpoint_files(checkpoint: Checkpoint) -> list[Path]:
    """Return a checkpoint's weights, and the JSON files that say how they are to be read."""
    if checkpoint.gguf:
        first = checkpoint.gguf.path
        return [first.with_name(name) for name in shard_names(first.name)]
    return [*checkpoint.fetch_weights(), *checkpoint.folder.glob("*.json")]
