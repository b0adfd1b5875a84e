"""This module manages `quantize`'s output folder. It removes unfinished work, never finished work.

Files are written to a staging folder, and moved to the output folder when they are all there.
"""

import contextlib
import glob
import logging
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from worker.errors import TokenwellError

log = logging.getLogger(__name__)

STAGING_SUFFIX = ".partial"
# A file system or a file manager puts these, and hidden files, into folders that count as empty.
_SYSTEM_FILES = ("lost+found", "Thumbs.db", "desktop.ini")


@contextlib.contextmanager
def staged_folder(output: Path) -> Iterator[Path]:
    """Yield a staging folder to write in, whose files go to `output` when the block ends."""
    try:
        staging = _make_staging_folder(output)
        try:
            yield staging
        except BaseException:
            shutil.rmtree(staging, ignore_errors=True)
            raise
    except OSError as error:
        raise TokenwellError(f"Cannot write {output}: {error.strerror or error}.") from error
    _publish(staging, output)


def _make_staging_folder(output: Path) -> Path:
    if output.exists() and not output.is_dir():
        raise TokenwellError(f"{output} exists already: give --output a new folder.")
    if foreign := _first_foreign_entry(output):
        raise TokenwellError(
            f"{output} exists already, and holds {foreign}: give --output a new or empty folder."
        )
    for folder in (output.parent, output):
        for leftover in folder.glob(f"{glob.escape(output.name)}.*{STAGING_SUFFIX}"):
            log.warning("%s is from another run. Delete it if that run has ended", leftover)
    # An existing folder may be a mount point. No rename can replace that, or reach into it.
    parent = output if output.is_dir() else output.parent
    staging = parent / f"{output.name}.{uuid.uuid4().hex[:8]}{STAGING_SUFFIX}"
    staging.mkdir(parents=True)
    log.info("Writing in %s until the checkpoint is whole", staging)
    return staging


def _first_foreign_entry(folder: Path) -> str | None:
    """Return the name of something in the folder that could be mixed up with our files."""
    if not folder.is_dir():
        return None
    for name in _entry_names(folder):
        is_harmless = name.startswith(".") or name.endswith(STAGING_SUFFIX) or name in _SYSTEM_FILES
        if not is_harmless:
            return name
    return None


def _publish(staging: Path, output: Path) -> None:
    """Move the finished checkpoint into place. If that fails, it stays in the staging folder."""
    try:
        if foreign := _first_foreign_entry(output):
            raise FileExistsError(f"{foreign} has appeared there")
        if output.is_dir():
            _move_files(staging, output)
        else:
            staging.rename(output)
    except (OSError, KeyboardInterrupt) as error:
        reason = getattr(error, "strerror", None) or str(error) or "interrupted"
        raise TokenwellError(
            f"Cannot move the checkpoint to {output}: {reason}. "
            f"It is finished, and is in {staging}."
        ) from error


def _move_files(staging: Path, output: Path) -> None:
    """Move all of the staged files, or none."""
    # config.json goes last, so the folder does not look like a checkpoint until it is one.
    names = sorted(_entry_names(staging), key=lambda name: name == "config.json")
    try:
        for name in names:
            (staging / name).rename(output / name)
    except BaseException:
        for name in names:
            if not (staging / name).exists():
                (output / name).rename(staging / name)
        raise
    with contextlib.suppress(OSError):  # A failure leaves only an empty folder.
        staging.rmdir()


def _entry_names(folder: Path) -> list[str]:
    return sorted(entry.name for entry in folder.iterdir())
