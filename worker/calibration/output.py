"""The output folder of `quantize`. Unfinished work is removed, and finished work never is."""

import contextlib
import glob
import logging
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from worker.errors import TokenwellError

log = logging.getLogger(__name__)

DRAFT_SUFFIX = ".partial"
# A file system or a file manager puts these, and hidden files, into folders that count as empty.
_CLUTTER = ("lost+found", "Thumbs.db", "desktop.ini")


@contextlib.contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yield a draft folder to write in, whose files go to `path` when the block ends."""
    try:
        draft = _make_draft(path)
        try:
            yield draft
        except BaseException:
            shutil.rmtree(draft, ignore_errors=True)
            raise
    except OSError as error:
        raise TokenwellError(f"Cannot write {path}: {error.strerror or error}.") from error
    _publish(draft, path)


def _make_draft(path: Path) -> Path:
    if path.exists() and not path.is_dir():
        raise TokenwellError(f"{path} exists already: give --output a new folder.")
    if found := _occupant(path):
        raise TokenwellError(
            f"{path} exists already, and holds {found}: give --output a new or empty folder."
        )
    for folder in (path.parent, path):
        for leftover in folder.glob(f"{glob.escape(path.name)}.*{DRAFT_SUFFIX}"):
            log.warning("%s is from another run. Delete it if that run has ended", leftover)
    # An existing folder may be a mount point. No rename can replace that, or reach into it.
    home = path if path.is_dir() else path.parent
    draft = home / f"{path.name}.{uuid.uuid4().hex[:8]}{DRAFT_SUFFIX}"
    draft.mkdir(parents=True)
    log.info("Writing in %s until the checkpoint is whole", draft)
    return draft


def _occupant(path: Path) -> str | None:
    """Return the name of something in the folder that could be mixed up with our files."""
    names = sorted(entry.name for entry in path.iterdir()) if path.is_dir() else []
    for name in names:
        if not (name.startswith(".") or name.endswith(DRAFT_SUFFIX) or name in _CLUTTER):
            return name
    return None


def _publish(draft: Path, path: Path) -> None:
    try:
        if found := _occupant(path):
            raise FileExistsError(f"{found} has appeared there")
        if path.is_dir():
            _move_files(draft, path)
        else:
            draft.rename(path)
    except (OSError, KeyboardInterrupt) as error:
        reason = getattr(error, "strerror", None) or str(error) or "interrupted"
        raise TokenwellError(
            f"Cannot move the checkpoint to {path}: {reason}. It is finished, and is in {draft}."
        ) from error


def _move_files(draft: Path, path: Path) -> None:
    """Move all of the draft's files or none. The folder is no checkpoint until the last is in."""
    names = sorted((entry.name for entry in draft.iterdir()), key=lambda n: n == "config.json")
    try:
        for name in names:
            (draft / name).rename(path / name)
    except BaseException:
        for name in names:
            if not (draft / name).exists():
                (path / name).rename(draft / name)
        raise
    with contextlib.suppress(OSError):  # only an empty folder would be left
        draft.rmdir()
