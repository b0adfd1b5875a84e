"""From a checkpoint to a rounded one, and how far that is from the original."""

import contextlib
import logging
import statistics
import sys
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import psutil
import torch
from torch import Tensor
from transformers.utils.logging import tqdm

from worker.calibration.nf4 import Inputs, round_plainly, round_with_care
from worker.calibration.output import new_folder
from worker.calibration.passes import LazyModel, Mapped
from worker.calibration.texts import from_file, written_by_model
from worker.calibration.writing import Shards, copy_small_files, write_config
from worker.errors import LoadError, TokenwellError, summary
from worker.loading.checkpoint import Checkpoint
from worker.loading.classes import ModelClasses
from worker.loading.hardware import default_threads, release_memory
from worker.loading.introspection import CausalModel, declared_context, expert_stacks, find_layers
from worker.loading.model import skeleton_of, weights_of
from worker.loading.tokenizer import load_tokenizer
from worker.loading.weights import Weights
from worker.model_worker import ModelWorker
from worker.options import WorkerOptions
from worker.quantization.formats import find_scheme
from worker.quantization.saved import saved_matrix
from worker.runners.checks import mean_kl
from worker.sources import ModelSources

log = logging.getLogger(__name__)

_LENGTH = 256  # tokens of a passage
_HELD_OUT = 5  # one passage in so many
_BYTES_PER_VALUE = 16  # all tokens pass a layer at once, which holds some copies in float32
_LARGE = 4e9  # parameters, from which the text is written in int4 rather than in int8
Passages = list[list[int]]


@dataclass(frozen=True)
class Report:
    kl: float
    plain_kl: float
    measured_tokens: int
    nbytes: int


def quantize(options: WorkerOptions, output: Path, text: Path | None, tokens: int) -> Report:
    """Raises only TokenwellError."""
    torch.set_num_threads(options.threads or default_threads())
    output = output.expanduser().resolve()
    with new_folder(output) as folder, _reporting(f"Cannot quantise {options.model_path}"):
        sources = ModelSources(options)
        classes = ModelClasses(sources.base, options.trust_remote_code)
        skeleton = skeleton_of(classes)
        _require_suitable(sources, classes, skeleton)
        passages = _passages(options, sources, classes, skeleton, text, tokens)
        held_out = passages[::_HELD_OUT][:8]
        lazy = LazyModel(classes)
        _write_small_files(sources, classes, lazy, folder)
        nbytes = _write_weights(lazy, [p for p in passages if p not in held_out], Shards(folder))
    release_memory()

    measured_tokens = sum(map(len, held_out))
    log.info("%s is finished. Measuring it on %d other tokens", output, measured_tokens)
    with _reporting(f"{output} is finished, but cannot be measured"):
        classes.checkpoint = Checkpoint.find(str(output))
        classes.scheme = find_scheme(classes.checkpoint)
        kl, plain_kl = _measure(lazy, weights_of(classes, skeleton), held_out)
    return Report(kl, plain_kl, measured_tokens, nbytes)


@contextlib.contextmanager
def _reporting(failure: str) -> Iterator[None]:
    """Turn another library's exception into a LoadError that starts with `failure`."""
    try:
        yield
    except TokenwellError:
        raise
    except Exception as error:
        log.debug(failure, exc_info=True)
        raise LoadError(f"{failure}: {summary(error)}") from error


def _passages(
    options: WorkerOptions,
    sources: ModelSources,
    classes: ModelClasses,
    skeleton: CausalModel,
    text: Path | None,
    tokens: int,
) -> Passages:
    """Return about `tokens` tokens to calibrate on, and a share more to hold out."""
    widest = max(max(p.shape) for p in find_layers(skeleton)[1].parameters())
    if tokens * widest * _BYTES_PER_VALUE > (free := psutil.virtual_memory().available):
        most = free // widest // _BYTES_PER_VALUE
        raise LoadError(f"--calibration-tokens: there is memory for about {most:,} of them.")
    length = min(_LENGTH, declared_context(skeleton.config.get_text_config()) or _LENGTH)
    count = max(_HELD_OUT, tokens // length * _HELD_OUT // (_HELD_OUT - 1))
    if text:
        return from_file(text, load_tokenizer(classes, sources.tokenizer_of(None)), count, length)
    dtype = "int8" if sum(p.numel() for p in skeleton.parameters()) < _LARGE else "int4"
    given = options.model_dump()
    given.update(dtype=dtype, max_model_len=length, max_batch_size=64, max_pause=60)
    with ModelWorker(**given) as worker:
        return written_by_model(worker.client, worker.info.chat_template != "none", count, length)


def _write_small_files(
    sources: ModelSources, classes: ModelClasses, lazy: LazyModel, folder: Path
) -> None:
    copy_small_files(sources.base, folder)
    if sources.tokenizer_of(None) is not sources.base:
        copy_small_files(sources.tokenizer_of(None), folder, ("config.", "generation_config."))
    write_config(folder, classes.values, str(lazy.floats).removeprefix("torch."), lazy.spared)


def _measure(lazy: LazyModel, written: Weights, held_out: Passages) -> tuple[float, float]:
    """Return the KL from the original model of the written weights, and that of plain NF4."""
    exact = lazy.logits(held_out)

    def as_written(name: str, _: Mapped) -> Tensor:
        saved = saved_matrix(written[f"{name}.weight"])
        assert saved is not None
        return saved.codes().all_values()

    def distance(values: Callable[[str, Mapped], Tensor]) -> float:
        for name, matrix in lazy.matrices.items():
            matrix.instead = lambda _, name=name, matrix=matrix: values(name, matrix)
        return statistics.fmean(map(mean_kl, exact, lazy.logits(held_out)))

    return distance(as_written), distance(lambda _, matrix: round_plainly(matrix.weight))


def _require_suitable(
    sources: ModelSources, classes: ModelClasses, skeleton: torch.nn.Module
) -> None:
    name = sources.given.name
    if sources.adapters:
        raise LoadError(f"{name} is an adapter: quantise its base, or the model merged with it.")
    if classes.scheme:
        raise LoadError(f"{name} is quantised already, by {classes.scheme.method}.")
    linears = [m for m in skeleton.modules() if isinstance(m, torch.nn.Linear)]
    own_class = sum(type(m) is not torch.nn.Linear for m in linears) > len(linears) / 2
    if own_class or any(map(expert_stacks, skeleton.modules())):
        raise LoadError(
            f"transformers cannot load the {'layers' if own_class else 'experts'} of {name} from "
            "bitsandbytes' format: serve it with --dtype int4 instead."
        )


def _write_weights(lazy: LazyModel, passages: Passages, shards: Shards) -> int:
    """In one forward. Each matrix is rounded when its inputs come, which the ones before made."""
    waiting, progress = dict(lazy.matrices), tqdm(total=len(lazy.matrices), desc="Rounding")
    last: list[tuple[weakref.ref[Tensor], Inputs]] = []

    def round_now(name: str, x: Tensor | None) -> Tensor:
        if name not in waiting:
            raise ValueError(f"it multiplies by {name} more than once")
        if x is not None and not (last and last[0][0]() is x):
            last.clear()
            last.append((weakref.ref(x), Inputs(x.reshape(-1, x.shape[-1]).float())))
        weight = waiting.pop(name).weight
        if not weight.isfinite().all():
            raise LoadError(f"The checkpoint's {name}.weight holds NaN or infinite values.")
        rounded, values = round_with_care(weight, None if x is None else last[0][1], lazy.floats)
        shards.add(rounded.tensors(f"{name}.weight"))
        progress.update()
        if len(waiting) % max(1, len(lazy.matrices) // 10) == 0 and not sys.stderr.isatty():
            log.info("%d of %d matrices to go", len(waiting), len(lazy.matrices))
        return values

    for name, matrix in waiting.items():
        matrix.instead = partial(round_now, name)
    lazy.run_layers(passages)
    for name in list(waiting):  # text did not reach them
        round_now(name, None)
    progress.close()
    rest = {k: v for k, v in lazy.tensors.items() if k.removesuffix(".weight") not in lazy.matrices}
    places, ties = set[int](), getattr(lazy.model, "all_tied_weights_keys", {})
    for name, tensor in rest.items():
        if name not in ties or tensor.data_ptr() != rest[ties[name]].data_ptr():
            place = tensor.untyped_storage().data_ptr()  # safetensors refuses shared memory
            shards.add({name: tensor.clone() if place in places else tensor})
            places.add(place)
    shards.finish()
    for matrix in lazy.matrices.values():
        matrix.instead = None
    return shards.nbytes
