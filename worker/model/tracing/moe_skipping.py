"""This module saves tracing time by running only the first of several equivalent MoE blocks.

That block is their representative. Each of the others records its input, and returns the
representative's output.
"""

from collections.abc import Callable
from functools import partial

from torch import Tensor, nn

from worker.model.tracing.equivalence import MoEBlock
from worker.model.tracing.fake_weights import FakeWeights, is_norm
from worker.model.tracing.trace import SkippedMoECall


class MoESkipper:
    """The skipper decides which MoE blocks of a tracing model are skipped, and answers for them."""

    def __init__(
        self, representatives: dict[MoEBlock, MoEBlock], layers: nn.ModuleList, weights: FakeWeights
    ) -> None:
        """`representatives` maps every MoE block to the first block that is equivalent to it."""
        # This maps each block that has never run to the representative that runs for it.
        self.skipped: dict[MoEBlock, MoEBlock] = {}
        for block, representative in representatives.items():
            if block is representative:
                continue
            if _is_whole_feed_forward(representative, layers[representative.layer_index]):
                self.skipped[block] = representative
        self._weights = weights
        self._outputs: dict[MoEBlock, object] = {}

    def skipped_modules(self) -> set[nn.Module]:
        """Return the modules within the skipped blocks, which need no fake weights."""
        modules: set[nn.Module] = set()
        for block in self.skipped:
            modules.update(block.module.modules())
        return modules

    def install_hooks(self) -> None:
        """Make the representatives save their outputs, and the skipped blocks return those."""
        for representative in set(self.skipped.values()):
            representative.module.register_forward_hook(partial(self._save_output, representative))
        for block in self.skipped:
            block.module.forward = partial(self._skip_or_run, block, block.module.forward)

    def clear_outputs(self) -> None:
        """Forget the outputs of the previous forward pass."""
        self._outputs.clear()

    def _save_output(
        self, block: MoEBlock, module: nn.Module, args: object, output: object
    ) -> None:
        self._outputs[block] = _cloned(output)

    def _skip_or_run(
        self, block: MoEBlock, forward: Callable[..., object], *args: Tensor, **kwargs: object
    ) -> object:
        """Stand in for the `forward` method of a skipped block."""
        has_one_input = len(args) == 1 and all(value is None for value in kwargs.values())
        if not has_one_input and block in self.skipped:
            # Another argument may tell the block which layer it is in, so it has to run.
            self._stop_skipping(block)
        representative = self.skipped.get(block)
        if representative is None:
            return forward(*args, **kwargs)
        hidden_states = args[0].flatten(0, -2).clone()
        self._weights.recorder.trace.add(SkippedMoECall(block, representative, hidden_states))
        return _cloned(self._outputs[representative])

    def _stop_skipping(self, block: MoEBlock) -> None:
        del self.skipped[block]
        with self._weights.tracker.paused():
            for name, module in block.module.named_modules(prefix=block.name):
                self._weights.install(name, module)


def _is_whole_feed_forward(block: MoEBlock, layer: nn.Module) -> bool:
    """Return True if the block has no norm, and no sibling but the mixer has matrices."""
    others_with_matrices = 0
    for child in layer.children():
        has_matrix = any(parameter.dim() > 1 for parameter in child.parameters())
        if has_matrix and child is not block.module:
            others_with_matrices += 1
    return others_with_matrices <= 1 and not any(map(is_norm, block.module.modules()))


def _cloned(output: object) -> object:
    """Return a copy of a block's output, because the layer may add to it in place."""
    if isinstance(output, tuple):
        return tuple(map(_cloned, output))
    if isinstance(output, Tensor):
        return output.clone()
    return output
