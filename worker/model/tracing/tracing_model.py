"""The tracing model is a second instance of a model's class, on the CPU and with fake weights.

Its forward pass costs almost nothing, even for a large model. What remains to be seen in it is
exactly the code between the weight matrices, which is the model's structure.
"""

import copy
import warnings
from collections.abc import Callable
from functools import partial
from typing import Literal

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel, initialization

from worker.loading.introspection import (
    CausalModel,
    find_embedding,
    find_layers,
    find_lm_head,
    has_custom_code,
    is_linear,
)
from worker.model.dataflow.findings import Observations, Origin
from worker.model.dataflow.taint import TaintTracker
from worker.model.spec import UnsupportedError, Vector
from worker.model.tracing.equivalence import (
    find_moe_blocks,
    find_representative_layers,
    is_weight_buffer,
)
from worker.model.tracing.fake_weights import FakeWeights, fake_vector, is_norm
from worker.model.tracing.meta_parameters import parameters_on_meta
from worker.model.tracing.moe_skipping import MoESkipper
from worker.model.tracing.trace import NormCall, Recorder, Routing, Trace

# This says how closely a forward pass is watched. "none" is much the fastest, and suits a code path
# that has been analyzed before. "taint" runs the taint analysis, and "comparisons" also logs the
# numbers that positions and lengths are compared with.
Analysis = Literal["none", "taint", "comparisons"]


class TracingModel:
    """A tracing model runs a model's own code, and records a trace of each forward pass."""

    def __init__(
        self, real_model: CausalModel, config: PreTrainedConfig, dtype: torch.dtype
    ) -> None:
        self.recorder = Recorder()
        self.tracker = TaintTracker(idealize=dtype == torch.float32)
        self._dtype = dtype
        self.model = self._construct(real_model, config)
        self.layers_name, self._layers = find_layers(self.model)
        if not self._layers:
            raise UnsupportedError("it has no list of layers")
        self._copy_buffers(real_model)

        # Modules are compared now, before fake weights and hooks make them all differ.
        moe_blocks = find_moe_blocks(self.layers_name, self._layers)
        self.representative_layers = list(range(len(self._layers)))
        if not has_custom_code(real_model):
            text_config = self.model.config.get_text_config()
            self.representative_layers = find_representative_layers(self._layers, text_config)

        self.tracker.max_experts = max((block.num_experts for block in moe_blocks), default=0)
        self.tracker.vocab_size = len(find_embedding(self.model).weight)
        self.weights = FakeWeights(self.recorder, self.tracker, dtype, self.layers_name)
        self.moe_skipper = MoESkipper(moe_blocks, self._layers, self.weights)
        self._install_fake_weights()
        self._install_hooks()

    def run(
        self, forward: Callable[[], Tensor], gain: float, routing: Routing, analysis: Analysis
    ) -> tuple[Trace, Observations]:
        """Trace `forward`, a function that calls `self.model` and returns the logits.

        The model is declined if the taint analysis finds a violation.
        """
        self.moe_skipper.clear_outputs()
        # Code that needs idealization must run under the tracker even when nothing is analyzed.
        if analysis == "none" and not self.tracker.idealizer.has_changed_anything:
            return self.recorder.record(forward, gain, routing), Observations()
        with self.tracker.observing(log_comparisons=analysis == "comparisons") as observations:
            trace = self.recorder.record(forward, gain, routing)
        if observations.violations:
            raise UnsupportedError(observations.violations[0])
        return trace, observations

    def vectors_in(
        self, module_name: str, *, buffers: bool = True, recurse: bool = False
    ) -> list[Vector]:
        """Return a module's parameters that have one axis, and also such buffers if asked."""
        module = self.model.get_submodule(module_name)
        tensors: dict[str, Tensor] = dict(module.named_parameters(module_name, recurse))
        if buffers:
            tensors.update(module.named_buffers(module_name, recurse))
        return [Vector(name, values) for name, values in tensors.items() if values.dim() == 1]

    def drop_redundant_layers(self) -> int:
        """Delete the layers after the last representative layer, and return how many remain."""
        num_layers = max(self.representative_layers) + 1
        del self._layers[num_layers:]
        return num_layers

    def _construct(self, real_model: CausalModel, config: PreTrainedConfig) -> CausalModel:
        """Return a new instance of the model's class, with its parameters on the meta device."""
        config = copy.deepcopy(config)
        config.dtype = self._dtype
        config.get_text_config().dtype = self._dtype
        config._attn_implementation = _attention_implementations(real_model.config)
        config._experts_implementation = "eager"
        with (
            torch.random.fork_rng([]),
            warnings.catch_warnings(action="ignore"),  # The real model has already given them.
            initialization.no_init_weights(),
            parameters_on_meta(),
            self.tracker.observing(),  # Constructors compute RoPE frequencies and tables.
        ):
            model: CausalModel = type(real_model)(config).eval()
        self.tracker.idealizer.zeroes_empty_tensors = True
        return model

    def _copy_buffers(self, real_model: nn.Module) -> None:
        """Copy the real model's buffers, which may have been loaded, or filled in later."""
        real_buffers = dict(real_model.named_buffers())
        persistent_names = self.model.state_dict().keys()
        for name, buffer in self.model.named_buffers():
            if is_weight_buffer(name, buffer):
                buffer.copy_(fake_vector(name, buffer.shape))
                continue
            real = real_buffers.get(name)
            if real is None or real.shape != buffer.shape or real.is_meta:
                continue
            if self._dtype != torch.float32:
                # Code may take its dtype from a buffer, so the real buffer's dtype is kept too.
                path, _, key = name.rpartition(".")
                self.model.get_submodule(path)._buffers[key] = real.to("cpu", copy=True)
            elif real.dtype == buffer.dtype or name in persistent_names:
                # Any other buffer was computed and then cast, so the one made here is more exact.
                buffer.copy_(real)

    def _install_fake_weights(self) -> None:
        """Give fake weights to every module that runs, and make each norm record its calls."""
        lm_head = find_lm_head(self.model)
        skipped_modules = self.moe_skipper.skipped_modules()
        for name, module in self.model.named_modules():
            if module in skipped_modules:
                continue
            self.weights.install(name, module)
            if is_norm(module):
                module.register_forward_hook(partial(self._record_norm_call, name))
            elif lm_head is not None and module is lm_head and not is_linear(module):
                # A custom lm_head may do anything with its weight. The fused runner calls the real
                # module as it is, so here a plain linear layer can take its place.
                head = self.weights.projections[f"{name}.weight", None]
                module.forward = partial(nn.functional.linear, weight=head.weight, bias=head.bias)

    def _install_hooks(self) -> None:
        self.model.register_forward_pre_hook(self._mark_token_ids, with_kwargs=True)
        for module in self.model.modules():
            if isinstance(module, PreTrainedModel):
                # This method looks at the token ids, but only to log a warning.
                vars(module)["warn_if_padding_and_no_attention_mask"] = lambda *_: None
        for layer in self._layers:
            layer.register_forward_pre_hook(self._start_segment)
        self._layers[-1].register_forward_hook(self._start_segment)
        self.moe_skipper.install_hooks()

    def _mark_token_ids(self, model: nn.Module, args: object, kwargs: dict[str, Tensor]) -> None:
        self.tracker.mark(kwargs["input_ids"], Origin.TOKEN_IDS)

    def _start_segment(self, *hook_arguments: object) -> None:
        self.recorder.trace.start_segment()

    def _record_norm_call(
        self, name: str, module: nn.Module, args: tuple[Tensor, ...], output: Tensor
    ) -> Tensor:
        """Record a norm's call. A norm cancels a high gain, so scale its output up again."""
        trace = self.recorder.trace
        with self.tracker.paused():
            if trace.gain > 1:
                output = output * trace.gain
            if trace.is_detailed:
                is_gated = len(args) == 2 and isinstance(args[1], Tensor)
                trace.add(NormCall(name, module, args[0].clone(), output.clone(), is_gated))
        self.tracker.mark(output, Origin.ACTIVATIONS)
        return output


def _attention_implementations(config: PreTrainedConfig) -> dict[str, str | None]:
    """Return the implementation that a model has chosen, and that of each of its parts by name."""
    implementations = {"": config._attn_implementation}
    for name in config.sub_configs:
        implementations[name] = getattr(getattr(config, name), "_attn_implementation", None)
    return implementations
