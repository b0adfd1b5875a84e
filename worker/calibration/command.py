"""`quantize` turns a checkpoint into a calibrated one, and measures how much that loses."""

import contextlib
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch
from transformers.pytorch_utils import Conv1D

from worker.calibration.bit_budget import allocate_bits
from worker.calibration.evaluation import measure_kl
from worker.calibration.formats import FORMAT_OF_BITS, INT5
from worker.calibration.lazy_model import LazyModel, Passages
from worker.calibration.lm_head import check_lm_head, quantize_lm_head
from worker.calibration.output import staged_folder
from worker.calibration.output_hessian import choose_block_size, hessian_bytes
from worker.calibration.passages import generate_passages, read_passages
from worker.calibration.sensitivity import measure_sensitivities
from worker.calibration.weights import write_weights
from worker.calibration.writing import ShardWriter, copy_small_files, write_config
from worker.client import EngineClient
from worker.errors import LoadError, TokenwellError, summarize_error
from worker.loading.checkpoint import Checkpoint
from worker.loading.classes import ModelClasses
from worker.loading.hardware import default_threads, release_memory
from worker.loading.introspection import CausalModel, declared_context, find_layers
from worker.loading.model import build_skeleton, read_model_weights
from worker.loading.tokenizer import load_tokenizer
from worker.model_worker import ModelWorker
from worker.options import DEFAULT_HEAD_BITS, NF4_BITS, WorkerOptions
from worker.quantization.scheme import find_scheme
from worker.sources import ModelSources

log = logging.getLogger(__name__)

_PASSAGE_TOKENS = 256
# Every fifth passage, up to eight in all, is held out from calibration to measure the result on.
_HOLD_OUT_INTERVAL = 5
_MAX_HELD_OUT = 8
# All the tokens pass through a layer twice over, with a few float32 copies of each activation.
_BYTES_PER_ACTIVATION = 32
# A model with fewer parameters generates its passages in int8, and a larger one in int4.
_MAX_INT8_PARAMETERS = 4e9


@dataclass(frozen=True)
class Report:
    """A report gives the size of a quantized checkpoint, and its quality on held-out passages."""

    kl: float  # This is the mean KL divergence from the original model.
    plain_kl: float  # This is the same for NF4 without calibration.
    measured_tokens: int
    nbytes: int


def quantize(
    options: WorkerOptions,
    output: Path,
    calibration_file: Path | None,
    calibration_tokens: int,
    bits: float = NF4_BITS,
    head_bits: int = DEFAULT_HEAD_BITS,
) -> Report:
    """Write a quantized copy of a model to `output`. Every failure is a TokenwellError.

    Without a `calibration_file`, the model generates its own calibration text. A weight of the
    decoder's layers takes at most `bits` bits on average, in the CPU's kernels. The codes of
    the lm_head have `head_bits`.
    """
    torch.set_num_threads(options.threads or default_threads())
    output = output.expanduser().resolve()
    with staged_folder(output) as folder, _as_load_error(f"Cannot quantize {options.model_path}"):
        sources = ModelSources(options)
        classes = ModelClasses(sources.base, options.trust_remote_code, with_towers=True)
        skeleton = build_skeleton(classes)
        _check_quantizable(sources, classes, skeleton)
        _check_memory(skeleton, calibration_tokens)
        head_format = None if head_bits == DEFAULT_HEAD_BITS else FORMAT_OF_BITS[head_bits]
        if head_format:
            check_lm_head(skeleton)

        count, length = _passage_count_and_length(skeleton, calibration_tokens)
        if calibration_file:
            tokenizer = load_tokenizer(classes, sources.tokenizer_of(None))
            passages = read_passages(calibration_file, tokenizer, count, length)
        else:
            passages = _generate_with_worker(options, skeleton, count, length)
        held_out = passages[::_HOLD_OUT_INTERVAL][:_MAX_HELD_OUT]
        calibration_passages = [passage for passage in passages if passage not in held_out]

        model = LazyModel(classes)
        lm_head = None
        if head_format:
            lm_head = quantize_lm_head(model, calibration_passages, head_format)
        sensitivities = measure_sensitivities(model, calibration_passages)
        matrix_bits = allocate_bits(model, calibration_passages, sensitivities, bits)
        _write_small_files(sources, classes, model, matrix_bits, head_bits, folder)
        nbytes = write_weights(
            model, calibration_passages, sensitivities, matrix_bits, lm_head, ShardWriter(folder)
        )
    release_memory()

    measured_tokens = sum(map(len, held_out))
    log.info("%s is finished. Measuring it on %d other tokens", output, measured_tokens)
    with _as_load_error(f"{output} is finished, but cannot be measured"):
        classes.checkpoint = Checkpoint.find(str(output))
        classes.scheme = find_scheme(classes.checkpoint)
        kl, plain_kl = measure_kl(model, read_model_weights(classes, skeleton), held_out)
    return Report(kl=kl, plain_kl=plain_kl, measured_tokens=measured_tokens, nbytes=nbytes)


@contextlib.contextmanager
def _as_load_error(failure: str) -> Iterator[None]:
    """Turn another library's exception into a LoadError whose message starts with `failure`."""
    try:
        yield
    except TokenwellError:
        raise
    except Exception as error:
        log.debug(failure, exc_info=True)
        raise LoadError(f"{failure}: {summarize_error(error)}") from error


def _check_quantizable(
    sources: ModelSources, classes: ModelClasses, skeleton: torch.nn.Module
) -> None:
    """Raise LoadError unless this is a whole model in floats, with ordinary linear layers."""
    name = sources.requested.name
    if sources.adapters:
        raise LoadError(f"{name} is an adapter: quantize its base, or the model merged with it.")
    if sources.base.gguf:
        raise LoadError(f"{name} is a GGUF file: quantize the checkpoint that it was made from.")
    if classes.scheme:
        raise LoadError(f"{name} is quantized already, by {classes.scheme.method}.")

    linears = [module for module in skeleton.modules() if isinstance(module, torch.nn.Linear)]
    subclassed = [module for module in linears if type(module) is not torch.nn.Linear]
    # transformers does not quantize subclasses of Linear. A few, such as routers, do no harm.
    if len(subclassed) > len(linears) / 2:
        raise LoadError(
            f"transformers cannot load the layers of {name} from bitsandbytes' format: "
            "serve it with --dtype int4 instead."
        )


def _check_memory(skeleton: CausalModel, calibration_tokens: int) -> None:
    _, layers = find_layers(skeleton)
    widest = max(max(parameter.shape) for parameter in layers.parameters())
    widths = []
    for module in layers.modules():
        if type(module) is torch.nn.Linear:
            widths.append(module.out_features)
        elif isinstance(module, Conv1D):
            widths.append(module.nf)
    output_hessian_bytes = hessian_bytes(widths, choose_block_size(widths))
    spare_bytes = psutil.virtual_memory().available - output_hessian_bytes
    max_tokens = max(0, spare_bytes) // (widest * _BYTES_PER_ACTIVATION)
    if calibration_tokens > max_tokens:
        raise LoadError(f"--calibration-tokens: there is memory for about {max_tokens:,} of them.")


def _passage_count_and_length(skeleton: CausalModel, calibration_tokens: int) -> tuple[int, int]:
    """Return how many passages to get, including those to hold out, and the tokens in each."""
    context_length = declared_context(skeleton.config.get_text_config())
    length = min(_PASSAGE_TOKENS, context_length or _PASSAGE_TOKENS)
    calibration_count = calibration_tokens // length
    count = calibration_count * _HOLD_OUT_INTERVAL // (_HOLD_OUT_INTERVAL - 1)
    return max(_HOLD_OUT_INTERVAL, count), length


def _generate_with_worker(
    options: WorkerOptions, skeleton: CausalModel, count: int, length: int
) -> Passages:
    parameter_count = sum(parameter.numel() for parameter in skeleton.parameters())
    dtype = "int8" if parameter_count < _MAX_INT8_PARAMETERS else "int4"
    worker_options = options.model_dump()
    worker_options.update(dtype=dtype, max_model_len=length, max_batch_size=64, max_pause=60)
    with ModelWorker(**worker_options) as worker:
        if not isinstance(worker.client, EngineClient):
            raise LoadError("Only a model that generates text can be calibrated.")
        has_chat_template = worker.info.chat_template != "none"
        return generate_passages(worker.client, count, length, has_chat_template=has_chat_template)


def _write_small_files(
    sources: ModelSources,
    classes: ModelClasses,
    model: LazyModel,
    matrix_bits: dict[str, int],
    head_bits: int,
    folder: Path,
) -> None:
    copy_small_files(sources.base, folder)
    tokenizer_source = sources.tokenizer_of(None)
    if tokenizer_source is not sources.base:
        copy_small_files(tokenizer_source, folder, skip_prefixes=("config.", "generation_config."))
    dtype_name = str(model.stored_dtype).removeprefix("torch.")
    unquantized = [name for name, bits in matrix_bits.items() if bits not in FORMAT_OF_BITS]
    has_int5 = INT5 in map(FORMAT_OF_BITS.get, matrix_bits.values())
    needs_tokenwell = bool(model.experts_modules) or has_int5 or head_bits in FORMAT_OF_BITS
    skipped = [*model.skipped_modules, *unquantized]
    write_config(folder, classes.config_json, dtype_name, skipped, needs_tokenwell=needs_tokenwell)
