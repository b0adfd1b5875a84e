"""This module loads a model: it plans the memory, reads the weights and converts them."""

import contextlib
import copy
import logging
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedModel

from worker.errors import LoadError
from worker.kernels.library import Kernels, library_path
from worker.loading.classes import ModelClasses
from worker.loading.config_errors import explaining_config_errors
from worker.loading.gguf.weights import read_gguf_weights
from worker.loading.hardware import Hardware
from worker.loading.hooks import with_loading_hooks
from worker.loading.introspection import CausalModel, declared_context, is_linear
from worker.loading.model_cache import ModelCache, open_model_cache
from worker.loading.mtp import as_one_layer_model
from worker.loading.packed_weights import PackedWeightCache
from worker.loading.plan import LoadPlan, make_plan
from worker.loading.weight_loader import WeightLoader
from worker.loading.weights import (
    FLOAT_NAMES,
    Weights,
    adapt_to_model,
    read_weights,
    stored_float_type,
)
from worker.options import WorkerOptions, format_size
from worker.quantization.linear.tensor import PackedStack, PackedTensor, packed_tensors
from worker.quantization.policy import MatmulBackend, WeightFormat
from worker.quantization.saved import SavedStack, saved_matrix

log = logging.getLogger(__name__)

_PLAN_TOLERANCE = 1.1  # Weights that exceed their planned size by this factor cause a warning.
_MAX_NAMED_TENSORS = 3  # An error message names at most so many faulty tensors.


@dataclass(frozen=True)
class LoadedModel:
    """This is a model with its weights in their final formats, on their devices."""

    model: CausalModel
    config: object  # This copy was made before the model's code could change the config.
    plan: LoadPlan
    kernels: Kernels | None  # The C kernels are here only if the weights are packed for them.
    kernel_name: str
    cache: ModelCache | None = None


def load_model(classes: ModelClasses, hardware: Hardware, options: WorkerOptions) -> LoadedModel:
    """Load the checkpoint of `classes`, downloading its weights if need be."""
    kernels = _open_kernels(options.kernels) if hardware.kind == "cpu" else None
    backend = _choose_backend(hardware, options, kernels)
    original_config = copy.deepcopy(classes.config)
    plan, weights = _plan_and_read_weights(classes, hardware, backend, options)

    plan = replace(plan, has_int8_kv_cache=options.kv_cache_dtype == "int8")
    cache = open_model_cache(classes, plan, options)

    with contextlib.ExitStack() as stack:
        packed_weights = None
        # Float weights are only copied, which is as fast as reading them from the cache.
        if cache and kernels and plan.weight_format.is_quantized:
            packed_weights = stack.enter_context(
                PackedWeightCache(cache, kernels, plan.weight_bytes)
            )
        loader = WeightLoader(plan, kernels, packed_weights)
        model = build_model(classes, plan.float_dtype, weights, loader.prepare)
        loader.finish(model)

    kernel_name = kernels.name if kernels else "torch"
    measured_plan = _with_measured_sizes(plan, model, hardware)
    if backend is MatmulBackend.BITSANDBYTES:
        _warn_if_larger_than_planned(measured_plan, plan)
        if plan.weight_format.is_quantized:
            kernel_name = "bitsandbytes"
    return LoadedModel(model, original_config, measured_plan, kernels, kernel_name, cache)


def build_skeleton(classes: ModelClasses) -> CausalModel:
    """Build the model on the meta device, where it has all its modules but no weights."""
    config = copy.deepcopy(classes.config)
    with contextlib.ExitStack() as stack:
        stack.enter_context(explaining_config_errors(classes.checkpoint.name, classes.config_json))
        # The three flags say that neither a quantizer, DeepSpeed nor hub kernels are in use.
        for context in classes.model_class.get_init_context(
            torch.float32, False, False, False, config
        ):
            stack.enter_context(context)
        skeleton: CausalModel = classes.model_class(config)
    return skeleton


def read_model_weights(classes: ModelClasses, skeleton: CausalModel) -> Weights:
    """Return the checkpoint's tensors, mapped from disk, under the model's names for them."""
    if classes.checkpoint.gguf:
        return read_gguf_weights(classes.checkpoint.gguf, skeleton)
    weights = read_weights(classes.checkpoint.fetch_weights())
    if classes.is_mtp_layer:
        weights = as_one_layer_model(weights, skeleton)
    return adapt_to_model(weights, skeleton, classes.scheme)


def build_model(
    classes: ModelClasses,
    dtype: torch.dtype,
    weights: Weights,
    prepare: Callable[[CausalModel], None],
) -> CausalModel:
    """Build the model with the given weights, and empty the dictionary that held them.

    `prepare` is called with the model just before its weights arrive.
    """
    missing_names: set[str] = set()
    folder = str(classes.checkpoint.folder)
    model: CausalModel
    # This calls the base class's method, because old overrides of it predate its arguments.
    model, report = PreTrainedModel.from_pretrained.__func__(
        with_loading_hooks(classes.model_class, folder, missing_names, prepare),
        None,
        state_dict=weights,
        config=classes.config,
        dtype=dtype,
        # Tokenwell reads that file itself. Giving a config here also skips custom_generate/.
        generation_config=GenerationConfig(),
        use_kernels=False,
        output_loading_info=True,
        ignore_mismatched_sizes=True,  # They are refused below, by name.
    )
    weights.clear()
    misshapen = []
    for name, found, expected in report["mismatched_keys"]:
        misshapen.append(f"{name} ({list(found)}, where config.json implies {list(expected)})")
    if misshapen:
        raise LoadError(f"The checkpoint has the wrong shape for {_first_few(misshapen)}.")
    if lacking := [name for name in missing_names if not classes.is_unused(name)]:
        raise LoadError(f"The checkpoint lacks {_first_few(lacking)}.")
    if classes.scheme:
        _require_no_dropped_bias(model, report["unexpected_keys"])
    return model.eval().requires_grad_(False)


def _require_no_dropped_bias(model: nn.Module, unexpected_names: Iterable[str]) -> None:
    """Refuse a bias that a quantizer added to a layer, and that the model has no place for."""
    linear_layers = {name for name, module in model.named_modules() if is_linear(module)}
    for name in sorted(unexpected_names):
        module_name, _, key = name.rpartition(".")
        if key == "bias" and module_name in linear_layers:
            raise LoadError(f"The checkpoint has {name}, and the model has none.")


def _first_few(names: list[str]) -> str:
    listed = ", ".join(sorted(names)[:_MAX_NAMED_TENSORS])
    if len(names) <= _MAX_NAMED_TENSORS:
        return listed
    return f"{listed} and {len(names) - _MAX_NAMED_TENSORS} more"


def _open_kernels(name: str) -> Kernels | None:
    """Return the C kernels that `--kernels` names, or None if another library is to run."""
    if name in ("torch", "bitsandbytes"):
        return None
    path = library_path()
    if path is not None:
        return Kernels(path, name, torch.get_num_threads())
    if name != "auto":
        raise LoadError(f"--kernels {name} needs the C kernels, which were not built.")
    log.warning(
        "The C kernels were not built, so torch's slower operations run, and int4 takes as much "
        "memory as int8. Install a C compiler, then install Tokenwell again."
    )
    return None


def _choose_backend(
    hardware: Hardware, options: WorkerOptions, kernels: Kernels | None
) -> MatmulBackend:
    if hardware.kind != "cpu" or options.kernels == "bitsandbytes":
        return MatmulBackend.BITSANDBYTES
    if kernels is None:
        return MatmulBackend.TORCH_CPU
    return MatmulBackend.NATIVE


def _plan_and_read_weights(
    classes: ModelClasses, hardware: Hardware, backend: MatmulBackend, options: WorkerOptions
) -> tuple[LoadPlan, Weights]:
    """Plan from the config first, so that a model that cannot fit is refused before its download.

    The plan is made again if the weights turn out to differ from what the config says of them.
    """
    skeleton = build_skeleton(classes)
    if not options.max_model_len and not declared_context(skeleton.config.get_text_config()):
        log.warning(
            "Found no context length in the config, so a default is assumed. If the model was "
            "trained for another, give it with --max-model-len."
        )

    def plan_for(float_type: str, weights: Weights) -> LoadPlan:
        return make_plan(
            skeleton,
            hardware,
            backend,
            requested=options.dtype,
            stored_floats=WeightFormat(float_type),
            scheme=classes.scheme,
            saved_sizes=_saved_sizes(weights, backend),
            saved_names=weights,
        )

    declared_type = _declared_float_type(classes)
    plan = plan_for(declared_type, {}) if declared_type else None

    log.info("Loading the weights of %s", classes.checkpoint.name)
    weights = read_model_weights(classes, skeleton)
    if classes.scheme and not _saved_sizes(weights, backend):
        log.warning("Ignoring the quantizer's settings, because no weight is quantized")
        classes.scheme = None
        plan = None
    actual_type = stored_float_type(weights) or declared_type or "float32"
    if plan is None or classes.scheme or actual_type != declared_type:
        plan = plan_for(actual_type, weights)
    return plan, weights


def _saved_sizes(weights: Weights, backend: MatmulBackend) -> dict[str, int]:
    """Return the bytes that each weight which was saved quantized will take, by its name."""

    def size_of(weight: Tensor) -> int:
        if isinstance(weight, SavedStack):
            return sum(map(size_of, weight.experts))
        matrix = saved_matrix(weight)
        if matrix is None:
            return 0
        return matrix.nbytes if backend is MatmulBackend.NATIVE else matrix.unpacked_bytes

    sizes = {}
    for name, weight in weights.items():
        if size := size_of(weight):
            sizes[name] = size
    return sizes


def _declared_float_type(classes: ModelClasses) -> str | None:
    """Return the name of the float type that config.json declares, if it declares a known one."""
    name = classes.config_json.get("dtype") or classes.config_json.get("torch_dtype")
    return name if name in FLOAT_NAMES.values() else None


def _with_measured_sizes(plan: LoadPlan, model: nn.Module, hardware: Hardware) -> LoadPlan:
    """Return the plan with the bytes that each device really holds, in place of the estimates."""
    sizes: Counter[torch.device] = Counter()
    # A tied embedding and lm_head may be two tensors with one matrix.
    matrices = {id(packed.matrix): packed.matrix for packed in packed_tensors(model)}
    for matrix in matrices.values():
        sizes[matrix.device] += matrix.nbytes
    for tensor in (*model.parameters(), *model.buffers()):
        if not isinstance(tensor, PackedTensor | PackedStack):
            sizes[tensor.device] += tensor.nbytes
    bytes_per_device = tuple(sizes[device] for device in hardware.devices)
    return replace(plan, weight_bytes_per_device=bytes_per_device)


def _warn_if_larger_than_planned(measured: LoadPlan, plan: LoadPlan) -> None:
    if measured.weight_bytes > _PLAN_TOLERANCE * plan.weight_bytes:
        log.warning(
            "The weights take %s, where %s was planned",
            format_size(measured.weight_bytes),
            format_size(plan.weight_bytes),
        )
