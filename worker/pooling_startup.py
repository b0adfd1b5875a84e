"""This module starts an embedder or a reranker, as startup.py starts a model that generates."""

import logging
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from worker.errors import LoadError, summarize_error
from worker.info import Info
from worker.loading.checkpoint import Checkpoint
from worker.loading.classes import ModelClasses
from worker.loading.hardware import Hardware, describe_gpus
from worker.loading.introspection import config_value, declared_context, find_embedding
from worker.loading.model import LoadedModel, load_model
from worker.loading.pooling_recipe import PoolerConfig, read_recipe
from worker.loading.tokenizer import load_tokenizer
from worker.options import Task, WorkerOptions, format_size
from worker.pooling.client import PoolingClient
from worker.pooling.engine import BatchLimits, PoolingEngine
from worker.pooling.inputs import PoolingInputProcessor
from worker.pooling.job import PoolingInput
from worker.pooling.model import PoolingModel
from worker.runners.checks import Check
from worker.sampling.params import FloatArray
from worker.sharing import SharedResources, yield_between_matmuls
from worker.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_DEFAULT_CONTEXT = 512
# On a CPU, a larger batch is slower, since its activations no longer stay in the cache.
_BATCH_TOKENS = {"cpu": 1024, "mps": 4096, "cuda": 16384}
_ACTIVATIONS_PER_TOKEN = 16  # A forward holds about so many hidden states for each token.
_PROBE_TEXTS = ("The well is deep, and it never runs dry in the summer.", "A river.")
# A padded batch may differ from single inputs by this much, relative to the size of the results.
_TOLERANCE = {torch.float32: 1e-3, torch.float16: 2e-2, torch.bfloat16: 5e-2}
_QUANTIZED_TOLERANCE = 5e-2


@dataclass(frozen=True)
class StartedPoolingEngine:
    """The engine is built, and its `run` has yet to be called."""

    engine: PoolingEngine
    client: PoolingClient
    info: Info


def start_pooling_engine(
    checkpoint: Checkpoint,
    task: Task,
    hardware: Hardware,
    options: WorkerOptions,
    shared: SharedResources,
) -> StartedPoolingEngine:
    if checkpoint.gguf:
        raise LoadError(f"A GGUF file is served only for generation, and not to {task}.")
    for flag in ("lora", "lora_dir", "draft_model", "chat_template"):
        if getattr(options, flag):
            raise LoadError(f"--{flag.replace('_', '-')} does not apply to {checkpoint.name}.")
    recipe = read_recipe(checkpoint, task, options.pooling)
    classes = ModelClasses(checkpoint, options.trust_remote_code, auto_class=recipe.auto_class)
    tokenizer_source = options.tokenizer and Checkpoint.find(options.tokenizer, weights=False)
    hf_tokenizer = load_tokenizer(classes, tokenizer_source or None)
    context_length = _context_length(classes.config, hf_tokenizer, recipe, options)
    options = options.model_copy(
        update={"dtype": _dtype(options, hardware), "max_model_len": context_length}
    )
    loaded = load_model(classes, hardware, options)

    tokenizer = Tokenizer(hf_tokenizer, find_embedding(loaded.model).weight.shape[0])
    pad_token_id = config_value(classes.config, "pad_token_id", default=hf_tokenizer.pad_token_id)
    model = PoolingModel(loaded, recipe, pad_token_id or 0)
    probes = []
    for text in _PROBE_TEXTS:
        token_ids = tokenizer.encode(text, add_special_tokens=True)[:context_length]
        probes.append(PoolingInput(np.array(token_ids, np.int32)))
    alone = _run_alone(model, probes, task, checkpoint.name)
    num_outputs = alone.shape[1]
    padding_check = _check_padding(model, probes, alone, loaded)

    turns = shared.turns_on(hardware)
    yield_between_matmuls(loaded.model, turns, options.max_pause)
    batch_tokens = _BATCH_TOKENS[hardware.kind]
    max_inputs = None if padding_check.passed else 1
    limits = BatchLimits(batch_tokens, options.max_queue, max_inputs)
    engine = PoolingEngine(model, recipe.normalizes, limits, turns)
    input_processor = PoolingInputProcessor(tokenizer, recipe, context_length, num_outputs)
    hidden_size = find_embedding(loaded.model).weight.shape[1]
    token_bytes = _ACTIVATIONS_PER_TOKEN * hidden_size * loaded.plan.activation_dtype.itemsize
    for device, size in zip(hardware.devices, loaded.plan.weight_bytes_per_device, strict=True):
        shared.claim(device, size + token_bytes * max(batch_tokens, context_length))

    info = Info(
        model=options.model_path,
        revision=checkpoint.commit,
        dtype=loaded.plan.weight_format.value,
        device=hardware.name,
        runner="pooling",
        runner_reason=_describe(recipe),
        kernels=loaded.kernel_name,
        threads=torch.get_num_threads(),
        context_length=context_length,
        batching=padding_check.passed,
        max_batch_size=max_inputs or batch_tokens,
        chat_template="none",
        weight_bytes=loaded.plan.weight_bytes,
        cache_bytes=0,
        shims=classes.shims.applied,
        checks=[Check("all parameters loaded", True, "none missing or misshapen"), padding_check],
        prefix_reuse=False,
        gpus=describe_gpus(hardware),
        adapters=[],
        quantized_by=classes.scheme.method if classes.scheme else None,
        tool_calls="none",
        reasoning="none",
        task=task,
        images_reason=f"it is served to {task} text",
        dimensions=num_outputs if task == "embed" else None,
    )
    log.info(
        "Loaded %s in %s on %s, to %s (%s): weights %s, context %d tokens",
        *(info.model, info.dtype, info.device, task, info.runner_reason),
        *(format_size(info.weight_bytes), context_length),
    )
    return StartedPoolingEngine(engine, PoolingClient(input_processor, engine), info)


def _dtype(options: WorkerOptions, hardware: Hardware) -> str:
    if options.dtype == "int4":
        log.info("Using int8, because 4 bits would move the vectors and scores too far")
        return "int8"
    # A CPU computes the model's own forward faster in float32 than in 16 bits.
    if options.dtype == "auto" and hardware.kind == "cpu":
        return "float32"
    return options.dtype


def _context_length(
    config: Any, hf_tokenizer: Any, recipe: PoolerConfig, options: WorkerOptions
) -> int:
    """Return the length that the model was trained on, or that --max-model-len asks for."""
    # RoBERTa's config counts two positions that it cannot use, and its tokenizer does not.
    longest: int = min(declared_context(config) or _DEFAULT_CONTEXT, hf_tokenizer.model_max_length)
    if options.max_model_len is None:
        return recipe.max_length or longest
    positions = declared_context(config) or options.max_model_len
    if options.max_model_len > positions:
        raise LoadError(f"--max-model-len is beyond the {positions} positions of this model.")
    return options.max_model_len


def _run_alone(
    model: PoolingModel, probes: list[PoolingInput], task: Task, name: str
) -> FloatArray:
    try:
        rows = np.concatenate([model([probe]) for probe in probes])
    except Exception as error:
        raise LoadError(f"The model's own forward fails: {summarize_error(error)}") from error
    if not np.isfinite(rows).all():
        raise LoadError("The model gives NaN or infinite values on plain text.")
    if task == "rerank" and rows.shape[1] != 1:
        raise LoadError(f"{name} is a classifier with {rows.shape[1]} labels. A reranker has one.")
    return rows


def _check_padding(
    model: PoolingModel, probes: list[PoolingInput], alone: FloatArray, loaded: LoadedModel
) -> Check:
    """Find out whether an input gives the same result beside a longer one as it does alone."""
    name = "padded batch = single inputs"
    tolerance = _TOLERANCE[loaded.plan.activation_dtype]
    if loaded.plan.weight_format.is_quantized:
        tolerance = _QUANTIZED_TOLERANCE
    try:
        error = float(np.linalg.norm(model(probes) - alone) / np.linalg.norm(alone))
        check = Check(name, error <= tolerance, f"relative error {error:.1e}")
    except Exception as failure:
        check = Check(name, False, summarize_error(failure))
    if not check.passed:
        log.warning("Each input will run alone, because a padded batch differs: %s", check.detail)
    return check


def _describe(recipe: PoolerConfig) -> str:
    if recipe.task == "rerank":
        steps = ["answer logits" if recipe.answer_token_ids else "classifier", recipe.activation]
    else:
        steps = [f"{mode} pooling" for mode in recipe.modes]
        steps += ["a dense layer"] * len(recipe.dense_steps)
        if recipe.normalizes:
            steps.append("normalized")
    return ", ".join(steps)
