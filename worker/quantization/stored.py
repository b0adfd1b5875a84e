"""This module has what the readers of all layouts in safetensors files share."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from worker.quantization.linear.codes import Codes

# This holds the tensors of one module, by their names within it, such as "qweight".
ModuleTensors = dict[str, Tensor]

WORD_BITS = 32  # Most quantizers pack their codes into words of int32.
_CODE_TENSORS = ("qweight", "weight")


@dataclass(frozen=True)
class StoredMatrix:
    """This is a quantized matrix that has been found in a checkpoint, but not yet read."""

    shape: tuple[int, int]  # The order is [outputs, inputs].
    tensors: ModuleTensors
    reader: Callable[[ModuleTensors], Codes]
    high_bits: int = 0  # This is the same as in `Codes`.

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    def read(self) -> Codes:
        """Describe the matrix as `Codes`, with its small tensors copied out of the mapped file.

        A `Matrix` may keep its scales just as they are given to it, but always copies the codes.
        """
        tensors = dict(self.tensors)
        for name, tensor in self.tensors.items():
            if name not in _CODE_TENSORS:
                tensors[name] = tensor.clone()
        return self.reader(tensors)


def take(tensors: ModuleTensors, *names: str) -> ModuleTensors:
    """Remove and return those of the named tensors that are present."""
    return {name: tensors.pop(name) for name in names if name in tensors}


def as_bytes(tensor: Tensor) -> Tensor:
    return tensor.contiguous().flatten().view(torch.uint8)


def unpack_words(words: Tensor, bits: int, word_bits: int = WORD_BITS) -> Tensor:
    """Split each word of each row into its fields, from the lowest bits up."""
    shifts = torch.arange(0, word_bits, bits)
    fields = (words[..., None] >> shifts) & (2**bits - 1)
    return torch.flatten(fields, 1)


def order_by_group(group_of_input: Tensor, group_size: int) -> Tensor:
    """Return the inputs sorted by their groups, which then are runs. This serves act-order."""
    order = group_of_input.argsort(stable=True)
    runs = torch.arange(len(order)) // max(group_size, 1)
    if group_size == 0 or not torch.equal(group_of_input[order].long(), runs):
        raise ValueError("its groups differ in size")
    return order
