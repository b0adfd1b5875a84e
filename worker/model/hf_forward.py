"""This module calls a Hugging Face model's own `forward`, one step of generation at a time.

Each model is called in the way that `generate` called it in the version of transformers that the
model was written for. The generic runner and the start-up checks both go through this module.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from worker.kernels.transfer import upload_ints
from worker.loading.introspection import (
    CausalModel,
    find_embedding,
    find_lm_head,
    has_custom_code,
    is_custom_code,
)
from worker.lora.layers import LoRAManager
from worker.sampling.params import PROMPT_LOGPROBS_ROWS

# A padding style says how left-padded rows are described to a model.
# - "mask" is for most models, which take a 2-D attention mask and one position for each token.
# - "own positions" is for prefix models, which build their positions themselves. They take a 4-D
#   mask in which True hides a key.
PaddingStyle = Literal["mask", "own positions"]
PADDING_STYLES: tuple[PaddingStyle, ...] = ("mask", "own positions")

# The keyword arguments of a model's `forward` may be anything that its code asks for.
_ModelInputs = dict[str, Any]
# A model returns a `ModelOutput`, which is a dictionary, or a tuple of its logits and its cache.
_ModelOutput = dict[str, object] | Sequence[object]

_GENERATE_METHODS = (
    "generate",
    "_sample",
    "_get_logits_processor",
    "_get_stopping_criteria",
    "_update_model_kwargs_for_generation",
)
# These are the names under which models take and return their cache.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state", "mems")


class HfForward:
    """This class runs a model's `forward`, with or without a cache, whatever its signature."""

    def __init__(
        self,
        model: CausalModel,
        new_cache: Callable[[], object],
        adapters: LoRAManager | None = None,
    ) -> None:
        self.model = model
        self.adapters = adapters
        self.new_cache = new_cache
        self.device: torch.device = find_embedding(model).weight.device
        self._lm_head = find_lm_head(model)
        # This becomes True once the lm_head's output is known to be the final logits.
        self._lm_head_gives_logits = False

        self._forward_parameters = _parameter_names(model.forward)
        self._prepare_parameters = _parameter_names(model.prepare_inputs_for_generation)
        self._uses_current_api = (
            "next_sequence_length" in self._prepare_parameters
            or "cache" in self._forward_parameters
        )
        self._cache_name = next(
            (name for name in _CACHE_NAMES if name in self._forward_parameters), "cache"
        )
        # Today's `generate` always passes `position_ids`, and custom code may rely on changing
        # them.
        self.expects_positions = self._uses_current_api and has_custom_code(model)
        # The capability probe also turns this on for a model that does not count its positions
        # from the length of its cache.
        self.always_passes_positions = self.expects_positions

    def skipped_overrides(self) -> list[str]:
        """Return the methods of today's `generate` that the custom code overrides.

        Old code is left out, because it overrides some only to repeat what they did in its day.
        """
        if not self.expects_positions:
            return []
        overrides = []
        for name in _GENERATE_METHODS:
            if is_custom_code(getattr(self.model, name, None)):
                overrides.append(name)
        return overrides

    def activate_adapters(self, adapter_ids: list[int]) -> contextlib.AbstractContextManager[None]:
        """Return a context in which the rows of a batch have these LoRA adapters."""
        if self.adapters is None:
            return contextlib.nullcontext()
        return self.adapters.activate(adapter_ids)

    def reference_logits(self, token_ids: list[int], positions: Tensor | None = None) -> Tensor:
        """Return every position's logits from a plain forward pass, which has no cache.

        All the faster paths are checked against these logits.
        """
        inputs: _ModelInputs = {
            "input_ids": torch.tensor([token_ids], device=self.device),
            "return_dict": True,
        }
        if positions is not None:
            inputs["position_ids"] = positions
        return _logits_of(self.model(**inputs))[0].float()

    def step(
        self,
        input_ids: Tensor,
        num_new_tokens: int,
        cache: object,
        lengths: list[int],
        padding: PaddingStyle | None = None,
    ) -> tuple[Tensor, object]:
        """Run one step, and return the logits of each row's last position and the updated cache.

        `input_ids` holds whole sequences, padded on the left, and `lengths` their real lengths.
        The cache must cover all but their last `num_new_tokens` columns.
        """
        inputs = self._inputs(input_ids, num_new_tokens, cache, lengths, padding)
        if "logits_to_keep" in self._forward_parameters:
            inputs["logits_to_keep"] = 1
        is_single_prefill = len(input_ids) == 1 and num_new_tokens > 1
        with self._limit_lm_head_to_last_position(enabled=is_single_prefill):
            output = self.model(**inputs)
        return _logits_of(output)[:, -1].float(), _cache_of(output)

    def step_with_all_logits(
        self, input_ids: Tensor, num_new_tokens: int, cache: object
    ) -> tuple[Iterator[Tensor], object]:
        """Run one step of one row, and return the logits of all new positions and the cache.

        The logits come a few positions at a time. Where it is possible they are also computed that
        way, to bound their memory.
        """
        lengths = [input_ids.shape[1]]
        inputs = self._inputs(input_ids, num_new_tokens, cache, lengths, None)
        if "return_last_logit" in inputs:
            inputs["return_last_logit"] = False
        if "logits_to_keep" in inputs:
            inputs["logits_to_keep"] = 0  # This means all of them.

        defer_lm_head = num_new_tokens > PROMPT_LOGPROBS_ROWS and self._lm_head_gives_logits
        with self._limit_lm_head_to_last_position(enabled=defer_lm_head) as hidden_states:
            output = self.model(**inputs)
        logit_slices: Iterator[Tensor]
        if hidden_states and self._lm_head:
            logit_slices = map(
                self._lm_head, hidden_states[0][-num_new_tokens:].split(PROMPT_LOGPROBS_ROWS)
            )
        else:
            logit_slices = iter(_logits_of(output)[0, -num_new_tokens:].split(PROMPT_LOGPROBS_ROWS))
        return (logits.float() for logits in logit_slices), _cache_of(output)

    def probe_lm_head(self, token_ids: list[int]) -> None:
        """Find out whether the lm_head's output is the logits, with no scaling or softcapping."""
        with self._limit_lm_head_to_last_position(enabled=True) as hidden_states:
            last_logits = self.reference_logits(token_ids)[-1]
        if hidden_states and self._lm_head:
            lm_head_output = self._lm_head(hidden_states[0][-1:])[0].float()
            self._lm_head_gives_logits = torch.equal(lm_head_output, last_logits)

    @contextlib.contextmanager
    def _limit_lm_head_to_last_position(self, *, enabled: bool) -> Iterator[list[Tensor]]:
        """Give the lm_head only the last position, and yield a list that collects its full inputs.

        Old code computes logits for a whole prompt, which takes gigabytes with a large vocabulary.
        """
        hidden_states: list[Tensor] = []
        if not enabled or self._lm_head is None:
            yield hidden_states
            return

        def keep_last_position(_: object, args: tuple[Tensor, ...]) -> tuple[Tensor, ...] | None:
            if len(args) != 1 or args[0].dim() != 3:
                return None
            # With one row, this gives [positions, hidden_size] whichever axis is the batch.
            all_positions = args[0].flatten(0, 1)
            hidden_states.append(all_positions)
            return (all_positions[None, -1:],)

        with self._lm_head.register_forward_pre_hook(keep_last_position):
            yield hidden_states

    def _inputs(
        self,
        input_ids: Tensor,
        num_new_tokens: int,
        cache: object,
        lengths: list[int],
        padding: PaddingStyle | None,
    ) -> _ModelInputs:
        """Return the arguments of `forward` for one step."""
        width = input_ids.shape[1]
        pad_lengths = upload_ints([width - length for length in lengths], self.device)
        # Padding gets negative positions.
        positions = torch.arange(width, device=self.device) - pad_lengths[:, None]
        attention_mask = (positions >= 0).long()
        if padding == "own positions":
            return self._build_prefix_model_inputs(input_ids, cache, lengths, attention_mask)

        wants_positions = padding == "mask" or self.always_passes_positions
        passes_positions = wants_positions and "position_ids" in self._forward_parameters
        position_ids = positions.clamp(min=0) if passes_positions else None
        inputs = self._prepare(input_ids, num_new_tokens, cache, attention_mask, position_ids)

        if num_new_tokens < width and inputs.get(self._cache_name) is None:
            # The model has dropped its cache, as LongRoPE does when it passes the original context.
            return self._prepare_without_cache(input_ids, attention_mask)

        if passes_positions:
            # Old code drops the positions, or passes them on without cutting them.
            prepared_positions = inputs.get("position_ids")
            if prepared_positions is None:
                prepared_positions = positions
            inputs["position_ids"] = prepared_positions[..., -num_new_tokens:]

        if num_new_tokens > 1 and inputs["input_ids"].shape[1] != num_new_tokens:
            # Old code keeps only the last token once it has a cache, and all tokens if it has
            # none. So a chunk of a prompt is cut from what it prepares without a cache.
            uncached_inputs = self._prepare_without_cache(input_ids, attention_mask)
            for name in ("input_ids", "position_ids"):
                if uncached_inputs.get(name) is not None:
                    inputs[name] = uncached_inputs[name][..., -num_new_tokens:]

        if inputs["input_ids"].shape[1] != num_new_tokens:
            raise ValueError("the model chose other tokens than the new ones")
        return inputs

    def _build_prefix_model_inputs(
        self, input_ids: Tensor, cache: object, lengths: list[int], attention_mask: Tensor
    ) -> _ModelInputs:
        """Return the inputs of a batched decode for a model that builds its own positions.

        The model prepares each row separately and without padding, and the positions are stacked.
        """
        inputs_by_row = []
        for row, length in enumerate(lengths):
            row_ids = input_ids[row : row + 1, -length:]
            inputs_by_row.append(
                self._prepare(row_ids, num_new_tokens=1, cache=cache, attention_mask=None)
            )
        return {
            **inputs_by_row[0],
            "input_ids": input_ids[:, -1:],
            "position_ids": torch.cat([inputs["position_ids"] for inputs in inputs_by_row]),
            "attention_mask": (attention_mask == 0)[:, None, None],
        }

    def _prepare_without_cache(self, input_ids: Tensor, attention_mask: Tensor) -> _ModelInputs:
        width = input_ids.shape[1]
        return self._prepare(input_ids, width, cache=None, attention_mask=attention_mask)

    def _prepare(
        self,
        input_ids: Tensor,
        num_new_tokens: int,
        cache: object,
        attention_mask: Tensor | None,
        position_ids: Tensor | None = None,
    ) -> _ModelInputs:
        """Call the model's `prepare_inputs_for_generation` with the arguments of its era."""
        width = input_ids.shape[1]
        is_first_step = num_new_tokens == width
        arguments: dict[str, object] = {"attention_mask": attention_mask, "use_cache": True}
        if position_ids is not None:
            arguments["position_ids"] = position_ids
        if self._uses_current_api:
            arguments["cache"] = cache
            arguments["next_sequence_length"] = num_new_tokens
            arguments["is_first_iteration"] = is_first_step
        else:
            arguments["past_key_values"] = cache
        if "is_first_forward" in self._prepare_parameters:
            arguments["is_first_forward"] = is_first_step
        if "cache_position" in self._prepare_parameters:
            num_cached_tokens = width - num_new_tokens
            arguments["cache_position"] = torch.arange(num_cached_tokens, width, device=self.device)

        inputs: _ModelInputs = self.model.prepare_inputs_for_generation(input_ids, **arguments)
        if "cache" in inputs:
            inputs[self._cache_name] = inputs.pop("cache")
        if "is_first_iteration" not in self._forward_parameters:
            inputs.pop("is_first_iteration", None)
        if "use_cache" in self._forward_parameters:
            # Old code falls back on `config.use_cache`, which training may have left turned off.
            inputs["use_cache"] = True
        return {**inputs, "return_dict": True}


def _parameter_names(function: Callable[..., object]) -> set[str]:
    return set(inspect.signature(function).parameters)


def _logits_of(output: _ModelOutput) -> Tensor:
    logits = output.get("logits") if isinstance(output, dict) else output[0]
    if not isinstance(logits, Tensor):
        raise TypeError("its forward gives no logits, so it is not a causal language model")
    return logits


def _cache_of(output: _ModelOutput) -> object:
    """Return the cache in a model's output, or None if it has none."""
    if not isinstance(output, dict):
        return output[1] if len(output) > 1 else None
    for name, value in output.items():
        if name in _CACHE_NAMES:
            return value
    return None
