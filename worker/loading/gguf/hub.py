"""This module fetches one GGUF model from a hub repository that holds several quantizations."""

import logging
import re
from pathlib import Path

from huggingface_hub.errors import RevisionNotFoundError

from worker.errors import LoadError, summarize_error
from worker.loading.gguf.files import files_with_tag, list_of_files, model_files, shard_names
from worker.loading.hub import HUB_TIMEOUT, HUB_TIMEOUT_IF_CACHED, Repository, download

log = logging.getLogger(__name__)

# An example is `owner/repository:Q4_K_M`. Ollama's users write `hf.co/` before it.
TAGGED_NAME = re.compile(r"(?:hf\.co/|huggingface\.co/)?(?P<id>[\w.-]+/[\w.-]+):(?P<tag>[\w./-]+)")


def fetch_model(repository_id: str, tag: str, revision: str | None) -> tuple[Path, str]:
    """Return the path of the model's first file, and its commit. Only that model is downloaded.

    If the hub fails, a cached copy is used. Without one, the hub's own exception is raised.
    """
    repository = Repository(repository_id, revision)
    cached = find_cached(repository, tag)
    try:
        commit, files = repository.list_files(HUB_TIMEOUT_IF_CACHED if cached else HUB_TIMEOUT)
        name = _choose_file(repository_id, files, tag)
        download(repository_id, commit, shard_names(name))
    except Exception as error:
        if cached is None or isinstance(error, RevisionNotFoundError):
            raise
        path, commit = cached
        log.warning("Using the cached %s at %s: %s", path.name, commit, summarize_error(error))
        return cached
    repository.remember(commit)
    return repository.snapshot(commit) / name, commit


def find_cached(repository: Repository, tag: str) -> tuple[Path, str] | None:
    """Return the first file and the commit of a model of which all files are in the cache."""
    for snapshot in repository.candidate_snapshots():
        names = [path.relative_to(snapshot).as_posix() for path in snapshot.glob("**/*.gguf")]
        matches = files_with_tag(names, tag)
        if len(matches) == 1 and set(shard_names(matches[0])) <= set(names):
            return snapshot / matches[0], snapshot.name
    return None


def _choose_file(repository_id: str, files: list[str], tag: str) -> str:
    matches = files_with_tag(files, tag)
    if len(matches) == 1:
        return matches[0]
    if matches:
        raise LoadError(
            f"{repository_id} has several files for {tag}: {list_of_files(matches)}. "
            "Give a file's whole name after the colon."
        )
    models = model_files(files)
    if not models:
        raise LoadError(f"{repository_id} has no GGUF files: give its name without :{tag}.")
    raise LoadError(f"{repository_id} has no file for {tag}. It has {list_of_files(models)}.")
