"""Start-up goes from the options to an engine that is ready to run."""

import logging
from dataclasses import dataclass, replace
from functools import partial

import torch

from worker.adapter_loading import AdapterLoader
from worker.engine.engine import Engine
from worker.errors import (
    LoadError,
    TokenwellError,
    find_missing_package,
    is_out_of_memory,
    summarize_error,
)
from worker.info import Info
from worker.inputs.factory import InputProcessorFactory
from worker.inputs.processor import InputProcessor
from worker.loading.classes import ModelClasses, built_in_namesake
from worker.loading.hardware import (
    Hardware,
    default_threads,
    describe_gpus,
    find_hardware,
    release_memory,
)
from worker.loading.introspection import declared_context, find_embedding, original_context
from worker.loading.model import LoadedModel, load_model
from worker.loading.pooling_recipe import find_task
from worker.loading.tokenizer import round_trips
from worker.lora.layers import LoRAManager
from worker.model.hf_forward import HfForward
from worker.options import WorkerOptions, format_size
from worker.pooling_startup import StartedPoolingEngine, start_pooling_engine
from worker.runners.capacity import MemoryBudget
from worker.runners.checks import Check
from worker.runners.draft_loader import load_draft_model, load_mtp_layer
from worker.runners.kernel_warnings import holding_kernel_warnings
from worker.runners.probes import ProbePrompts
from worker.runners.selection import RunnerSelector
from worker.sharing import SharedResources
from worker.sources import ModelSources
from worker.tokenizer import Tokenizer
from worker.vision.startup import check_vision, load_vision

log = logging.getLogger(__name__)

_DEFAULT_CONTEXT = 4096  # This is for a model that declares none.
_DEFAULT_PROBE_LENGTH = 64
# An adapter is held in float32 and in the kernels' format, at up to this multiple of its file.
_ADAPTER_GROWTH = 3


@dataclass(frozen=True)
class StartedEngine:
    """The engine is built, and its `run` has yet to be called."""

    engine: Engine
    # The model and each adapter have an input processor, under their name. The default is first.
    input_processors: dict[str, InputProcessor]
    info: Info
    adapter_loader: AdapterLoader | None = None  # Only with --lora-dir is there one.


def start_engine(
    options: WorkerOptions, shared: SharedResources
) -> StartedEngine | StartedPoolingEngine:
    """Load the model and build its engine. Every failure is raised as a LoadError."""
    try:
        started = _start_engine(options, shared)
    except TokenwellError:
        raise
    except Exception as error:
        log.debug("Loading failed", exc_info=True)
        hint = " Try --dtype int4, or a smaller --kv-cache-size." if is_out_of_memory(error) else ""
        raise LoadError(
            f"Cannot load {options.model_path}: {summarize_error(error)}{hint}"
        ) from error
    release_memory()
    return started


def _start_engine(
    options: WorkerOptions, shared: SharedResources
) -> StartedEngine | StartedPoolingEngine:
    # Whatever can fail without the weights comes first.
    log.info("Loading %s", options.model_path)
    torch.set_num_threads(options.threads or default_threads())
    hardware = find_hardware(options.device, options.max_memory, options.gpu_memory_utilization)
    hardware = shared.remaining(hardware)
    sources = ModelSources(options)
    task = find_task(sources.requested, options)
    if task != "generate":
        return start_pooling_engine(sources.requested, task, hardware, options, shared)
    trusted = options.trust_remote_code
    try:
        return _start_with(ModelClasses(sources.base, trusted), sources, hardware, options, shared)
    except Exception as error:
        # Custom code may miss a package as it is imported, in a constructor, or in its forward.
        missing = find_missing_package(error)
        class_name = built_in_namesake(sources.base) if missing and trusted else None
        if class_name is None:
            raise
        log.warning(
            "Using transformers' own %s, because the checkpoint's code cannot run: %s",
            class_name,
            str(missing),
        )
        del missing  # Its traceback holds any weights that were loaded.
    release_memory()
    classes = ModelClasses(sources.base, trusted, prefer_built_in=True)
    return _start_with(classes, sources, hardware, options, shared)


def _start_with(
    classes: ModelClasses,
    sources: ModelSources,
    hardware: Hardware,
    options: WorkerOptions,
    shared: SharedResources,
) -> StartedEngine:
    log.info("Loading the tokenizer")
    processor_factory = InputProcessorFactory(classes, sources, options)
    hf_tokenizer = processor_factory.hf_tokenizer

    # The draft model and the adapters take their memory before the served model is planned.
    extra_bytes = _ADAPTER_GROWTH * sum(adapter.nbytes for adapter in sources.adapters)
    draft = None
    if options.draft_model:
        draft = load_draft_model(options.draft_model, hf_tokenizer.get_vocab(), hardware, options)
        extra_bytes += draft.weight_bytes
    hardware = _reserve_on_first_device(hardware, extra_bytes)
    loaded = load_model(classes, hardware, options)
    adapters = _attach_adapters(loaded, sources, options)
    # On a GPU, an MTP layer would need every step's hidden states on the host.
    if options.speculation and options.mtp and loaded.kernels and not (draft or adapters):
        remaining = _reserve_on_first_device(hardware, loaded.plan.weight_bytes)
        if draft := load_mtp_layer(sources.base, remaining, options):
            extra_bytes += draft.weight_bytes
            hardware = _reserve_on_first_device(hardware, draft.weight_bytes)

    turns = shared.turns_on(hardware)
    # At least half of what the weights leave stays for the KV cache.
    tower_room = (hardware.budgets[0] - loaded.plan.weight_bytes_per_device[0]) // 2
    images = load_vision(sources.base, loaded, hf_tokenizer, tower_room, turns, options)
    extra_bytes += images.nbytes
    hardware = _reserve_on_first_device(hardware, images.nbytes)

    vocab_sizes = _vocab_sizes(loaded, adapters)
    if options.tokenizer and len(hf_tokenizer) > max(vocab_sizes):
        log.warning(
            "--tokenizer has %d tokens, and the model only %d", len(hf_tokenizer), max(vocab_sizes)
        )
    tokenizer = Tokenizer(hf_tokenizer, min(vocab_sizes))
    checks = _loading_checks(tokenizer, options)

    budget = MemoryBudget(
        _wanted_context_length(loaded, options),
        hardware.devices,
        hardware.budgets,
        loaded.plan,
        options,
        draft_token_bytes=draft.cache_bytes_per_token if draft else 0,
        cache_share=shared.cache_share,
    )
    forward = HfForward(loaded.model, classes.cache_factory(loaded.model), adapters)
    probes = _probe_prompts(loaded, tokenizer)
    with torch.inference_mode(), holding_kernel_warnings() as kernel_warnings:
        selector = RunnerSelector(loaded, forward, probes, budget)
        selected = selector.select()
        images = check_vision(images, selected, loaded, options.max_step_tokens)
        draft_model = draft.attach(selected, budget, tokenizer.vocab_size) if draft else None
    if selected.runner.name == "generic" and hardware.kind == "cuda":
        for warning in kernel_warnings:
            log.warning("%s", warning)
    capacity = selected.capacity
    options = options.model_copy(update={"max_batch_size": capacity.max_batch_size})

    log.info("Learning the chat and tool-call formats")
    processor_factory.measures_system_prompts = selected.runner.traits.num_state_slots > 0
    processor_factory.image_encoder = images.encoder
    input_processors = processor_factory.build(loaded.model, vocab_sizes, capacity.context_length)
    default_processor = input_processors[options.model_path]
    tool_calls, reasoning = _describe_reply_format(default_processor, tokenizer)
    layout = selected.runner.traits.cache_layout
    info = Info(
        model=options.model_path,
        revision=sources.requested.commit,
        dtype=loaded.plan.weight_format.value,
        device=hardware.name,
        runner=selected.runner.name,
        runner_reason=selected.reason,
        kernels=loaded.kernel_name,
        threads=torch.get_num_threads(),
        context_length=capacity.context_length,
        batching=selected.batches,
        max_batch_size=capacity.max_batch_size,
        chat_template=default_processor.renderer.source,
        weight_bytes=loaded.plan.weight_bytes + extra_bytes,
        cache_bytes=capacity.cache_bytes,
        shims=classes.shims.applied,
        checks=checks + selected.checks + ([images.check] if images.check else []),
        prefix_reuse=selected.reuses_prefixes,
        gpus=describe_gpus(hardware),
        tool_calls=tool_calls,
        reasoning=reasoning,
        adapters=list(input_processors)[1:],
        quantized_by=classes.scheme.method if classes.scheme else None,
        kv_cache_dtype=layout.buffers[0].dtype if layout and layout.buffers else None,
        draft_model=(options.draft_model or "mtp") if draft_model else None,
        takes_images=images.encoder is not None,
        images_reason=images.reason,
    )
    _log_summary(info)
    shared.claim_for_generation(hardware, loaded.plan, capacity.cache_bytes, extra_bytes)
    engine = Engine(
        selected.runner, capacity.num_pages, tokenizer.decode, options, draft_model, turns
    )
    if options.lora_dir is None or adapters is None:
        return StartedEngine(engine, input_processors, info)
    update_runner = partial(selector.update_adapters, selected)
    adapter_loader = AdapterLoader(
        options.lora_dir,
        loaded.model,
        adapters,
        update_runner,
        processor_factory,
        input_processors,
        engine,
    )
    return StartedEngine(engine, input_processors, info, adapter_loader)


def _reserve_on_first_device(hardware: Hardware, nbytes: int) -> Hardware:
    first, *others = hardware.budgets
    return replace(hardware, budgets=(first - nbytes, *others))


def _attach_adapters(
    loaded: LoadedModel, sources: ModelSources, options: WorkerOptions
) -> LoRAManager | None:
    if not sources.adapters and options.lora_dir is None:
        return None
    weights = {adapter.name: adapter.load_weights(loaded.model) for adapter in sources.adapters}
    return LoRAManager(loaded, weights, with_base=sources.default_adapter is None)


def _vocab_sizes(loaded: LoadedModel, adapters: LoRAManager | None) -> list[int]:
    """Return the base model's vocabulary size, and then each adapter's, which may be larger."""
    if adapters:
        return list(adapters.vocab_sizes.values())
    return [find_embedding(loaded.model).weight.shape[0]]


def _loading_checks(tokenizer: Tokenizer, options: WorkerOptions) -> list[Check]:
    # Loading would have raised if a parameter were missing.
    checks = [Check("all parameters loaded", True, "none missing or misshapen")]
    if options.startup_checks:
        passed = round_trips(tokenizer.hf_tokenizer)
        checks.append(Check("tokenizer round trip", passed, "on plain text"))
        if not passed:
            log.warning("The tokenizer does not give plain text back unchanged")
    return checks


def _wanted_context_length(loaded: LoadedModel, options: WorkerOptions) -> int:
    declared = declared_context(loaded.model.config.get_text_config())
    wanted = options.max_model_len or declared or _DEFAULT_CONTEXT
    if declared and wanted > declared:
        log.warning("--max-model-len is beyond the %d tokens that the model declares", declared)
    return wanted


def _probe_prompts(loaded: LoadedModel, tokenizer: Tokenizer) -> ProbePrompts:
    config = loaded.model.config.get_text_config()
    max_length = original_context(config) or declared_context(config) or _DEFAULT_PROBE_LENGTH
    return ProbePrompts(tokenizer.encode, tokenizer.vocab_size, max_length)


def _describe_reply_format(processor: InputProcessor, tokenizer: Tokenizer) -> tuple[str, str]:
    """Return how the model writes tool calls, and how it writes its reasoning."""
    descriptions = processor.renderer.reply_format(tools=True).describe()
    if getattr(tokenizer.hf_tokenizer, "response_template", None):
        description = "read by the tokenizer's response template"
        return description, description
    return descriptions


def _log_summary(info: Info) -> None:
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
