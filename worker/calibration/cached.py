"""`serve --calibrate` quantizes a model at its first start, and keeps that in the disk cache."""

import logging
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from worker.calibration.command import quantize
from worker.disk_cache.keys import files_identity, make_key
from worker.disk_cache.store import DiskCache, decode_json, encode_json, remove
from worker.errors import LoadError
from worker.loading.model_cache import checkpoint_files
from worker.options import DEFAULT_CALIBRATION_TOKENS, WorkerOptions
from worker.sources import ModelSources

log = logging.getLogger(__name__)

# The result is an ordinary checkpoint, which every later version reads, and it takes long to make.
# So its key leaves out the versions of the software. Raise this when the method gets better.
_METHOD_VERSION = 3
_CHECKSUMS_FILE = ".checksums"
_READ_BYTES = 1 << 24


@contextmanager
def calibrated_checkpoint(options: WorkerOptions, bits: float, head_bits: int) -> Iterator[Path]:
    """Yield the folder of the model's calibrated checkpoint. It may go when the block ends."""
    if options.dtype not in ("auto", "int4"):
        raise LoadError(
            f"--calibrate serves the model in int4, so not with --dtype {options.dtype}."
        )
    options = options.model_copy(update={"lora": [], "draft_model": None})
    sources = ModelSources(options)
    weights = checkpoint_files(sources.base)
    name = _entry_name(sources, weights, bits, head_bits)
    store = DiskCache.from_options(options)
    if store and _is_intact(store.use(name)):
        log.info("Using the calibrated checkpoint in %s", store.folder / name)
        yield store.folder / name
        return

    source_bytes = sum(file.stat().st_size for file in weights)
    with _new_folder(store, name, source_bytes) as folder:
        log.info("Calibrating the model's quantization, which takes minutes or hours")
        report = quantize(options, folder, None, DEFAULT_CALIBRATION_TOKENS, bits, head_bits)
        log.info("KL from the original: %.4f. Plain NF4: %.4f", report.kl, report.plain_kl)
        if store and folder.parent == store.folder:
            (folder / _CHECKSUMS_FILE).write_bytes(encode_json(_checksums(folder)))
            if not _is_intact(store.folder / name):  # Another server may have finished first.
                remove(store.folder / name)
                with suppress(OSError):
                    store.publish(folder, name)
        yield folder if folder.exists() or not store else store.folder / name


def _entry_name(sources: ModelSources, weights: list[Path], bits: float, head_bits: int) -> str:
    """Return a name that depends on every file of the model and its tokenizer."""
    files = set(weights)
    for checkpoint in (sources.base, sources.tokenizer_of(None)):
        for pattern in ("[!.]*", "*/**/*.py", "additional_chat_templates/*"):
            files.update(file for file in checkpoint.folder.glob(pattern) if file.is_file())
    return f"{make_key(_METHOD_VERSION, files_identity(files), bits, head_bits)}.calibrated"


@contextmanager
def _new_folder(store: DiskCache | None, name: str, source_bytes: int) -> Iterator[Path]:
    """Yield an empty folder, in the cache if possible. It is removed when the block ends."""
    try:
        if store is None:
            raise OSError("the disk cache is off")
        folder = store.reserve(name, source_bytes // 3)  # That is about what 4 bits leave of 16.
        folder.mkdir()
    except OSError as error:
        log.warning("The calibration will be repeated at each start: %s", error.strerror or error)
        folder = Path(tempfile.mkdtemp(prefix="tokenwell-"))
    try:
        yield folder
    finally:
        remove(folder)


def _is_intact(folder: Path) -> bool:
    try:
        return bool(decode_json((folder / _CHECKSUMS_FILE).read_bytes()) == _checksums(folder))
    except (OSError, ValueError):
        return False


def _checksums(folder: Path) -> dict[str, int]:
    checksums = {}
    for path in folder.rglob("[!.]*"):
        if path.is_file() and "__pycache__" not in path.parts:
            checksum = 0
            with path.open("rb") as file:
                while block := file.read(_READ_BYTES):
                    checksum = zlib.crc32(block, checksum)
            checksums[path.relative_to(folder).as_posix()] = checksum
    return checksums
