"""These changes make a quantized vision tower faster on a CPU, beyond its int8 matmuls."""

from typing import Any

from torch import Tensor, nn
from transformers.activations import GELUTanh

from worker.kernels.library import Kernels


class NativeGeluTanh(nn.Module):
    """This is GELU's tanh approximation in the C kernels. torch's own is several times slower."""

    def __init__(self, kernels: Kernels) -> None:
        super().__init__()
        self._kernels = kernels

    def forward(self, x: Tensor) -> Tensor:
        values = x.float().contiguous()
        out = values.new_empty(values.shape)
        kernels = self._kernels
        kernels.gelu_tanh(kernels.context, values.data_ptr(), values.numel(), out.data_ptr())
        return out.to(x.dtype)


def speed_up(blocks: list[nn.Module], kernels: Kernels) -> None:
    for block in blocks:
        block.register_forward_pre_hook(_make_contiguous)
        for name, module in list(block.named_modules()):
            if isinstance(module, GELUTanh):
                block.set_submodule(name, NativeGeluTanh(kernels))


def _make_contiguous(_: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """The patch embedding gives transposed hidden states, and each residual would keep them so."""
    return (arguments[0].contiguous(), *arguments[1:]) if arguments else arguments
