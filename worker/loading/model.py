"""Loading the weights."""

import contextlib
import copy
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import GenerationConfig, PreTrainedModel

from worker.errors import LoadError
from worker.kernels.library import Kernels, library_path
from worker.loading.classes import ModelClasses
from worker.loading.config_errors import explaining_config
from worker.loading.hardware import Hardware
from worker.loading.introspection import CausalModel, declared_context
from worker.loading.packing import detach_the_rest, pack_experts_on_arrival, pack_model
from worker.loading.placing import bytes_on_devices, place_on_arrival, place_the_rest
from worker.loading.plan import QUANTIZED, LoadPlan, make_plan
from worker.loading.watch import watched
from worker.loading.weights import FLOATS, Weights, for_model, read_weights, stored_type
from worker.options import WorkerOptions, format_size
from worker.quantization.saved import saved_matrix

log = logging.getLogger(__name__)

_PLAN_SLACK = 1.1


@dataclass(frozen=True)
class LoadedModel:
    model: CausalModel
    config: object  # as it was before the model's code changed it
    plan: LoadPlan
    kernels: Kernels | None
    kernel_name: str


def load_model(classes: ModelClasses, hardware: Hardware, options: WorkerOptions) -> LoadedModel:
    kernels = _kernels(options.kernels) if hardware.kind == "cpu" else None
    config, skeleton = copy.deepcopy(classes.config), skeleton_of(classes)
    if not options.max_model_len and not declared_context(skeleton.config.get_text_config()):
        log.warning(
            "Found no context length in the config, so a default is assumed. If the model was "
            "trained for another, give it with --max-model-len."
        )
    # Once with what the config says, to refuse a model that cannot fit before downloading it.
    stored = _declared_type(classes.values)
    saved_as = classes.scheme.dtype if classes.scheme else None
    plan_for = partial(make_plan, skeleton, options.dtype, hardware=hardware, saved_as=saved_as)
    plan = plan_for(stored) if stored else None
    log.info("Loading the weights of %s", classes.checkpoint.name)
    weights = weights_of(classes, skeleton)
    if saved_as and not any(map(saved_matrix, weights.values())):
        log.warning("Ignoring the quantiser's settings, because no weight is quantised")
        classes.scheme = saved_as = plan = None
        plan_for = partial(plan_for, saved_as=None)
    if plan is None or stored_type(weights) not in (None, stored):
        plan = plan_for(stored_type(weights) or stored or "float32")

    if hardware.kind == "cpu" and options.kernels != "bitsandbytes":
        packs = bool(kernels or plan.dtype in QUANTIZED)
        prepare = partial(pack_experts_on_arrival, dtype=plan.dtype, kernels=kernels)
        model = fill(classes, plan.floats, weights, prepare if packs else lambda _: None)
        if packs:  # what a quantiser has spared is not for us to round to 4 bits
            log.info("Packing the weights as %s", plan.dtype)
            pack_model(model, "int8" if saved_as else plan.dtype, kernels)
        else:
            detach_the_rest(model, None)
        return LoadedModel(model, config, plan, kernels, kernels.name if kernels else "torch")
    # Otherwise transformers' threads read ahead without limit, and may convert all they read.
    os.environ.setdefault("HF_DEACTIVATE_ASYNC_LOAD", "1")
    model = fill(classes, plan.floats, weights, partial(place_on_arrival, plan=plan))
    place_the_rest(model, plan)
    if hardware.kind == "cpu":  # on any other device, each tensor has been copied already
        detach_the_rest(model, None)
    name = "bitsandbytes" if plan.dtype in QUANTIZED else "torch"
    return LoadedModel(model, config, _as_loaded(plan, model, hardware), None, name)


def weights_of(classes: ModelClasses, skeleton: nn.Module) -> Weights:
    return for_model(read_weights(classes.checkpoint.fetch_weights()), skeleton, classes.scheme)


def _as_loaded(plan: LoadPlan, model: nn.Module, hardware: Hardware) -> LoadPlan:
    sizes = bytes_on_devices(model)
    loaded = replace(plan, weights=tuple(sizes[device] for device in hardware.devices))
    if loaded.weight_bytes > _PLAN_SLACK * plan.weight_bytes:
        actual, planned = format_size(loaded.weight_bytes), format_size(plan.weight_bytes)
        log.warning("The weights take %s, where %s was planned", actual, planned)
    return loaded


def _kernels(name: str) -> Kernels | None:
    if name in ("torch", "bitsandbytes"):
        return None
    if path := library_path():
        return Kernels(path, name, torch.get_num_threads())
    if name != "auto":
        raise LoadError(f"--kernels {name} needs the C kernels, which were not built.")
    log.warning(
        "The C kernels were not built, so torch's slower operations run, and int4 takes as much "
        "memory as int8. Install a C compiler, then install Tokenwell again."
    )
    return None


def skeleton_of(classes: ModelClasses) -> Any:
    config = copy.deepcopy(classes.config)
    with contextlib.ExitStack() as stack:
        stack.enter_context(explaining_config(classes.checkpoint.name, classes.values))
        for context in classes.model.get_init_context(torch.float32, False, False, False, config):
            stack.enter_context(context)
        return classes.model(config)


def _declared_type(values: dict[str, Any]) -> str | None:
    name = values.get("dtype") or values.get("torch_dtype")
    return name if name in FLOATS.values() else None


def fill(
    classes: ModelClasses,
    floats: torch.dtype,
    weights: Weights,
    prepare: Callable[[nn.Module], None],
) -> Any:
    """The model with these weights, which are taken out of the dictionary."""
    unfilled: set[str] = set()
    # The base method, because old overrides of it predate its arguments.
    model, report = PreTrainedModel.from_pretrained.__func__(
        watched(classes.model, str(classes.checkpoint.folder), unfilled, prepare),
        None,
        state_dict=weights,
        config=classes.config,
        dtype=floats,
        generation_config=GenerationConfig(),  # we read the file; this skips custom_generate/
        use_kernels=False,
        output_loading_info=True,
        ignore_mismatched_sizes=True,  # to name them below
    )
    weights.clear()
    misshapen = sorted(
        f"{name} ({list(found)}, where config.json implies {list(wanted)})"
        for name, found, wanted in report["mismatched_keys"]
    )
    for names, problem in (
        (misshapen, "has the wrong shape for"),
        (sorted(unfilled), "lacks"),
    ):
        if names:
            more = f" and {len(names) - 3} more" if len(names) > 3 else ""
            raise LoadError(f"The checkpoint {problem} {', '.join(names[:3])}{more}.")
    return model.eval().requires_grad_(False)
