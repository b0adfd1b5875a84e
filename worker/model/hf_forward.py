"""Calling a model the way the `generate` of its era did, one step at a time."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any, Literal

import torch
from torch import Tensor

from worker.kernels.transfer import upload_ints
from worker.loading.introspection import (
    CausalModel,
    find_embedding,
    find_head,
    has_custom_code,
    is_custom_code,
)
from worker.lora.layers import LoRAManager
from worker.sampling.params import SCORE_ROWS

# How padded rows are described to a model. Most take a 2-D mask and one position per token.
# Prefix models build positions of their own, and take a 4-D mask in which True hides a key.
Padding = Literal["mask", "own positions"]
PADDINGS: tuple[Padding, ...] = ("mask", "own positions")

_GENERATE_STEPS = (
    "generate",
    "_sample",
    "_get_logits_processor",
    "_get_stopping_criteria",
    "_update_model_kwargs_for_generation",
)
_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state", "mems")


class HfForward:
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
        self._head = find_head(model)
        self._head_is_last = False
        self._forward_takes = set(inspect.signature(model.forward).parameters)
        self._prepare_takes = set(inspect.signature(model.prepare_inputs_for_generation).parameters)
        self._modern = (
            "next_sequence_length" in self._prepare_takes or "cache" in self._forward_takes
        )
        # Today's `generate` always passes positions, and a checkpoint's own code may change them.
        self.expects_positions = self._modern and has_custom_code(model)
        self.always_gives_positions = self.expects_positions  # some do not count from their cache
        names = [name for name in _CACHE_NAMES if name in self._forward_takes]
        self._cache_name = names[0] if names else "cache"

    def skipped_overrides(self) -> list[str]:
        """Return the steps of today's `generate` that the checkpoint's code replaces.

        Old code is left out: it replaces some of them only to repeat what they did in its day.
        """
        if not self.expects_positions:
            return []
        methods = {name: getattr(self.model, name, None) for name in _GENERATE_STEPS}
        return [name for name, method in methods.items() if is_custom_code(method)]

    def adapted(self, ids: list[int]) -> contextlib.AbstractContextManager[None]:
        return self.adapters.applied(ids) if self.adapters else contextlib.nullcontext()

    def reference(self, tokens: list[int], positions: Tensor | None = None) -> Tensor:
        """The logits of every position from a plain forward: what all else is checked against."""
        ids = torch.tensor([tokens], device=self.device)
        given = {} if positions is None else {"position_ids": positions}
        return _logits(self.model(input_ids=ids, return_dict=True, **given))[0].float()

    def step(
        self,
        ids: Tensor,
        new: int,
        cache: object,
        lengths: list[int],
        padding: Padding | None = None,
    ) -> tuple[Tensor, object]:
        """Compute the last `new` columns of left-padded `ids`: each row's logits, and the cache."""
        inputs = self._inputs(ids, new, cache, lengths, padding)
        if "logits_to_keep" in self._forward_takes:
            inputs["logits_to_keep"] = 1
        with self._head_on_last_row(len(ids) == 1 and new > 1):
            output = self.model(**inputs)
        return _logits(output)[:, -1].float(), _cache(output)

    def step_with_all_logits(
        self, ids: Tensor, new: int, cache: object
    ) -> tuple[Iterator[Tensor], object]:
        """As `step` for one row, with the logits of all new positions, a few at a time."""
        inputs = self._inputs(ids, new, cache, [ids.shape[1]], None)
        if "return_last_logit" in inputs:
            inputs["return_last_logit"] = False
        if "logits_to_keep" in inputs:
            inputs["logits_to_keep"] = 0
        with self._head_on_last_row(new > SCORE_ROWS and self._head_is_last) as seen:
            output = self.model(**inputs)
        if seen and (head := self._head):
            slices = (head(part) for part in seen[0][-new:].split(SCORE_ROWS))
        else:
            slices = (part for part in _logits(output)[0, -new:].split(SCORE_ROWS))
        return (part.float() for part in slices), _cache(output)

    def learn_head(self, tokens: list[int]) -> None:
        """See whether the head's output is the logits, with no scaling or capping after it."""
        with self._head_on_last_row(True) as seen:
            last = self.reference(tokens)[-1]
        if seen and self._head:
            self._head_is_last = torch.equal(self._head(seen[0][-1:])[0].float(), last)

    @contextlib.contextmanager
    def _head_on_last_row(self, wanted: bool) -> Iterator[list[Tensor]]:
        """Old code makes logits for a whole prompt: gigabytes, at a large vocabulary."""
        seen: list[Tensor] = []

        def keep_last(_: object, args: tuple[Tensor, ...]) -> tuple[Tensor, ...] | None:
            if len(args) != 1 or args[0].dim() != 3:
                return None
            seen.append(args[0].flatten(0, 1))
            return (seen[-1][None, -1:],)

        with contextlib.ExitStack() as stack:
            if wanted and self._head is not None:
                stack.enter_context(self._head.register_forward_pre_hook(keep_last))
            yield seen

    def _inputs(
        self, ids: Tensor, new: int, cache: object, lengths: list[int], padding: Padding | None
    ) -> dict[str, Any]:
        width = ids.shape[1]
        first = upload_ints([width - length for length in lengths], self.device)
        positions = torch.arange(width, device=self.device) - first[:, None]
        mask = (positions >= 0).long()
        if padding == "own positions":
            return self._inputs_with_own_positions(ids, cache, lengths, mask)
        given = (
            padding == "mask" or self.always_gives_positions
        ) and "position_ids" in self._forward_takes
        extra = {"position_ids": positions.clamp(min=0)} if given else {}
        inputs = self._prepare(ids, new, cache, mask, extra)
        if new < width and inputs.get(self._cache_name) is None:
            # The model has dropped its cache, as LongRoPE does at its boundary.
            return self._prepare(ids, width, None, mask, {})
        if given:  # old code passes them on uncut, or drops them
            prepared = inputs.get("position_ids")
            inputs["position_ids"] = (positions if prepared is None else prepared)[..., -new:]
        if inputs["input_ids"].shape[1] != new > 1:
            # Once it has a cache, old code looks at the last token only. Without one, at all.
            whole = self._prepare(ids, width, None, mask, {})
            for name in ("input_ids", "position_ids"):
                if whole.get(name) is not None:
                    inputs[name] = whole[name][..., -new:]
        if inputs["input_ids"].shape[1] != new:
            raise ValueError("the model chose other tokens than the new ones")
        return inputs

    def _inputs_with_own_positions(
        self, ids: Tensor, cache: object, lengths: list[int], mask: Tensor
    ) -> dict[str, Any]:
        rows = [
            self._prepare(ids[row : row + 1, -length:], 1, cache, None, {})
            for row, length in enumerate(lengths)
        ]
        return {
            **rows[0],
            "input_ids": ids[:, -1:],
            "position_ids": torch.cat([row["position_ids"] for row in rows]),
            "attention_mask": (mask == 0)[:, None, None],
        }

    def _prepare(
        self, ids: Tensor, new: int, cache: object, mask: Tensor | None, extra: dict[str, Any]
    ) -> dict[str, Any]:
        width = ids.shape[1]
        options = {"attention_mask": mask, "use_cache": True, **extra}
        if self._modern:
            options.update(cache=cache, next_sequence_length=new, is_first_iteration=new == width)
        else:
            options["past_key_values"] = cache
        if "is_first_forward" in self._prepare_takes:
            options["is_first_forward"] = new == width
        if "cache_position" in self._prepare_takes:
            options["cache_position"] = torch.arange(width - new, width, device=self.device)
        inputs: dict[str, Any] = self.model.prepare_inputs_for_generation(ids, **options)
        if "cache" in inputs:
            inputs[self._cache_name] = inputs.pop("cache")
        if "is_first_iteration" not in self._forward_takes:
            inputs.pop("is_first_iteration", None)
        if "use_cache" in self._forward_takes:
            inputs["use_cache"] = True  # old code falls back on a config that training left off
        return {**inputs, "return_dict": True}


def _logits(output: Any) -> Tensor:
    logits = output.get("logits") if isinstance(output, dict) else output[0]
    if not isinstance(logits, Tensor):
        raise TypeError("its forward gives no logits, so it is not a causal language model")
    return logits


def _cache(output: Any) -> object:
    if not isinstance(output, dict):
        return output[1] if len(output) > 1 else None
    return next((value for name, value in output.items() if name in _CACHE_NAMES), None)
