"""Everything between the options and an engine that is ready to run."""

import logging
from dataclasses import dataclass, replace

import torch

from worker.engine.engine import Engine
from worker.errors import LoadError, TokenwellError, is_out_of_memory, summary
from worker.inputs.factory import InputProcessorFactory
from worker.inputs.processor import InputProcessor
from worker.loading.classes import ModelClasses
from worker.loading.hardware import default_threads, describe_gpus, find_hardware, release_memory
from worker.loading.introspection import declared_context, find_embedding, original_context
from worker.loading.model import load_model
from worker.loading.tokenizer import round_trips
from worker.lora.layers import LoRAManager
from worker.model.hf_forward import HfForward
from worker.options import WorkerOptions, format_size
from worker.runners.capacity import MemoryBudget
from worker.runners.checks import Check, ProbePrompts
from worker.runners.draft_loader import DraftModelLoader
from worker.runners.selection import choose_runner
from worker.sources import ModelSources
from worker.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_UNDECLARED_CONTEXT = 4096


@dataclass(frozen=True)
class Info:
    """What is being served, and how."""

    model: str
    revision: str | None
    dtype: str
    device: str
    runner: str
    runner_reason: str
    kernels: str
    threads: int
    context_length: int
    batching: bool
    max_batch_size: int
    chat_template: str
    weight_bytes: int
    cache_bytes: int
    shims: list[str]
    checks: list[Check]
    prefix_reuse: bool
    gpus: list[str]
    adapters: list[str]
    quantized_by: str | None
    tool_calls: str
    reasoning: str


@dataclass(frozen=True)
class Ready:
    engine: Engine
    input_processors: dict[
        str, InputProcessor
    ]  # by the model's or adapter's name, the default first
    info: Info


def start(options: WorkerOptions) -> Ready:
    """Raises only LoadError."""
    try:
        ready = _start(options)
    except TokenwellError:
        raise
    except Exception as error:
        log.debug("Loading failed", exc_info=True)
        hint = " Try --dtype int4, or a smaller --kv-cache-size." if is_out_of_memory(error) else ""
        raise LoadError(f"Cannot load {options.model_path}: {summary(error)}{hint}") from error
    release_memory()
    return ready


def _start(options: WorkerOptions) -> Ready:
    log.info("Loading %s", options.model_path)
    torch.set_num_threads(options.threads or default_threads())
    hardware = find_hardware(options.device, options.max_memory, options.gpu_memory_utilization)
    sources = ModelSources(options)
    classes = ModelClasses(sources.base, options.trust_remote_code)
    log.info("Loading the tokenizer")
    input_processors = InputProcessorFactory(classes, sources, options)
    hf_tokenizer, draft = input_processors.hf_tokenizer, None
    if options.draft_model:
        draft = DraftModelLoader(options.draft_model, hf_tokenizer.get_vocab(), hardware, options)
    # In float32 and in the kernels' own form, an adapter may take thrice the size of its file.
    beside = (draft.weight_bytes if draft else 0) + 3 * sum(a.nbytes for a in sources.adapters)
    hardware = replace(hardware, budgets=(hardware.budgets[0] - beside, *hardware.budgets[1:]))
    loaded = load_model(classes, hardware, options)
    model, adapters = loaded.model, None
    vocabularies = [find_embedding(model).weight.shape[0]]
    if sources.adapters:
        changes = {adapter.name: adapter.changes(model) for adapter in sources.adapters}
        adapters = LoRAManager(loaded, changes, with_base=sources.default is None)
        vocabularies = list(adapters.vocabularies.values())

    if options.tokenizer and (known := len(hf_tokenizer)) > max(vocabularies):
        log.warning("--tokenizer has %d tokens, and the model only %d", known, max(vocabularies))
    tokenizer = Tokenizer(hf_tokenizer, min(vocabularies))
    checks = [Check("all parameters loaded", True, "none missing or misshapen")]
    if options.startup_checks:
        checks.append(Check("tokenizer round trip", round_trips(hf_tokenizer), "on plain text"))
        if not checks[-1].passed:
            log.warning("The tokenizer does not give plain text back unchanged")
    config = model.config.get_text_config()
    declared = declared_context(config)
    probes = ProbePrompts(
        tokenizer.encode, tokenizer.vocab_size, original_context(config) or declared or 64
    )
    context = options.max_model_len or declared or _UNDECLARED_CONTEXT
    if declared and context > declared:
        log.warning("--max-model-len is beyond the %d tokens that the model declares", declared)
    budget = MemoryBudget(
        context,
        hardware.devices,
        hardware.budgets,
        loaded.plan,
        options,
        draft_token_bytes=draft.token_bytes if draft else 0,
    )
    calls = HfForward(model, classes.cache_maker(model), adapters)
    with torch.inference_mode():
        choice = choose_runner(loaded, calls, probes, budget)
        small = draft.beside(choice, budget, tokenizer.vocab_size) if draft else None
    options = options.model_copy(update={"max_batch_size": choice.capacity.rows})

    log.info("Learning the chat and tool-call formats")
    served = input_processors.build(model, vocabularies, choice.capacity.context)
    chat = served[options.model_path].chat
    tool_calls, reasoning = chat.style(tools=True).describe()
    if getattr(hf_tokenizer, "response_template", None):
        tool_calls = reasoning = "read by the tokenizer's response template"
    info = Info(
        model=options.model_path,
        revision=sources.given.commit,
        dtype=loaded.plan.dtype,
        device=hardware.name,
        runner=choice.runner.name,
        runner_reason=choice.reason,
        kernels=loaded.kernel_name,
        threads=torch.get_num_threads(),
        context_length=choice.capacity.context,
        batching=choice.batches,
        max_batch_size=options.max_batch_size,
        chat_template=chat.source,
        weight_bytes=loaded.plan.weight_bytes + beside,
        cache_bytes=choice.capacity.cache_bytes,
        shims=classes.shims.applied,
        checks=checks + choice.checks,
        prefix_reuse=choice.reuses_prefixes,
        gpus=describe_gpus(hardware),
        tool_calls=tool_calls,
        reasoning=reasoning,
        adapters=list(served)[1:],
        quantized_by=classes.scheme.method if classes.scheme else None,
    )
    _log(info)
    engine = Engine(choice.runner, choice.capacity.pages, tokenizer.decode, options, small)
    return Ready(engine, served, info)


def _log(info: Info) -> None:
    if info.shims:
        log.info("Shims for old code: %s", ", ".join(info.shims))
    if info.adapters:
        log.info("Adapters: %s", ", ".join(info.adapters))
    log.info("Runner: %s (%s); kernels: %s", info.runner, info.runner_reason, info.kernels)
    log.info(
        "Loaded %s in %s on %s: weights %s, cache up to %s, context %d tokens",
        info.model,
        info.dtype,
        info.device,
        format_size(info.weight_bytes),
        format_size(info.cache_bytes),
        info.context_length,
    )
