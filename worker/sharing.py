"""The models of one server share the memory of their devices, and take turns to compute."""

from collections import Counter, defaultdict
from dataclasses import replace
from functools import partial

import torch
from torch import nn

from worker.engine.turns import ComputeLock
from worker.loading.hardware import Hardware
from worker.loading.introspection import is_linear
from worker.loading.plan import LoadPlan

# A long forward gives up its turn after this share of --max-pause. The rest is for the operation
# that is running by then, and for the step of the stream that waits.
_SHARE_OF_PAUSE = 0.4


class SharedResources:
    """The workers that get one of these must be loaded one after another."""

    def __init__(self, num_generating_models: int = 1) -> None:
        self._num_caches_to_come = num_generating_models
        self._turns: defaultdict[torch.device, ComputeLock] = defaultdict(ComputeLock)
        self._budgets: dict[torch.device, int] = {}
        self._claimed: Counter[torch.device] = Counter()

    def turns_on(self, hardware: Hardware) -> ComputeLock:
        return self._turns[hardware.devices[0]]

    def remaining(self, hardware: Hardware) -> Hardware:
        """Return the devices with what earlier models have left of their budgets.

        Free memory alone would not tell, because a CPU's KV cache takes none until it is used.
        """
        budgets = []
        for device, budget in zip(hardware.devices, hardware.budgets, strict=True):
            whole_budget = self._budgets.setdefault(device, budget)
            budgets.append(min(budget, whole_budget - self._claimed[device]))
        return replace(hardware, budgets=tuple(budgets))

    def claim(self, device: torch.device, num_bytes: float) -> None:
        self._claimed[device] += int(num_bytes)

    def claim_for_generation(
        self, hardware: Hardware, plan: LoadPlan, cache_bytes: int, extra_bytes: int
    ) -> None:
        """Count a model with its KV cache. `extra_bytes` are for its adapters and draft model."""
        self.claim(hardware.devices[0], extra_bytes)
        for index, device in enumerate(hardware.devices):
            self.claim(device, plan.weight_bytes_per_device[index])
            self.claim(device, cache_bytes * plan.layer_shares[index])
        self._num_caches_to_come -= 1

    @property
    def cache_share(self) -> float:
        """Return the share of its usual room that the next model's default KV cache may take."""
        return 1 / max(1, self._num_caches_to_come)


def yield_between_matmuls(model: nn.Module, turns: ComputeLock, max_pause: float) -> None:
    """Make a model's own forward, which must run within a turn, pause for other streams' steps."""
    offer_turn = partial(turns.yield_after, _SHARE_OF_PAUSE * max_pause)
    for module in filter(is_linear, model.modules()):
        module.register_forward_pre_hook(lambda *_: offer_turn())
