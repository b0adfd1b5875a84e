"""This module tells the launches what they need to know about a GPU."""

import functools
from typing import NamedTuple

import torch

# A T4 has tensor cores too, but Triton no longer generates code for those.
_FIRST_WITH_MMA = (8, 0)
# Unless it is given a limit, the assembler may spill registers to fit more programs on a core.
MAX_REGISTERS = 255


class GpuProperties(NamedTuple):
    """A GPU's properties decide the sizes of tiles, and the number of splits."""

    cores: int  # These are its streaming multiprocessors.
    capability: tuple[int, int]

    def uses_tensor_cores(self, dtype: torch.dtype) -> bool:
        """True if `tl.dot` becomes `mma`. If not, each thread holds its operands in registers."""
        return self.capability >= _FIRST_WITH_MMA and dtype != torch.float32


@functools.cache
def card_of(device: torch.device) -> GpuProperties:
    properties = torch.cuda.get_device_properties(device)
    return GpuProperties(properties.multi_processor_count, (properties.major, properties.minor))
