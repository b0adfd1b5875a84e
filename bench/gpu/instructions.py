"""Count the instructions that the Triton matmul spends on each weight. This needs no GPU.

A kernel can read its weights at the speed of memory only if the cores keep up. An A100 or an H100
issues about 4.5 instructions in the time that its memory takes to deliver a 4-bit weight.
"""

import argparse

import torch

from bench.gpu.decoders import BITSANDBYTES_NF4
from bench.gpu.offline import OfflineCompiler
from bench.gpu.random_codes import FORMATS, random_codes
from worker.quantization.linear.base import DeviceMatrix
from worker.quantization.linear.bnb import Nf4Matrix
from worker.quantization.linear.torch_codes import CodedMatrix
from worker.runners.backends.triton.matmul import Matmul

_SHAPE = (128, 4096)
_WARP_SIZE = 32


def _matrix(name: str, dtype: torch.dtype) -> DeviceMatrix:
    if name == BITSANDBYTES_NF4:
        return Nf4Matrix.from_floats(torch.randn(_SHAPE), dtype)
    return CodedMatrix(random_codes(name, *_SHAPE), torch.device("cpu"), dtype)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--architecture", type=int, default=90, help="90 stands for sm_90")
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 16, 32, 64])
    arguments = parser.parse_args()
    compiler = OfflineCompiler(arguments.architecture)
    dtype = torch.bfloat16 if arguments.architecture >= 80 else torch.float16

    print("| Format |", *(f"{rows} rows |" for rows in arguments.rows))
    for name in (BITSANDBYTES_NF4, *FORMATS):
        weight = _matrix(name, dtype).device_weight()
        assert weight is not None
        matmul = Matmul([weight], dtype)
        cells = []
        for rows in arguments.rows:
            launch = matmul.launches(rows)[0]._replace(num_splits=1)
            matmul(torch.empty(rows, _SHAPE[1], dtype=dtype), launch)
            kernel = compiler.launched[-1]
            tile = launch.tile
            weights_per_thread = tile.outputs * tile.inputs / (tile.num_warps * _WARP_SIZE)
            registers, spilled = kernel.registers_and_spilled_bytes()
            count = kernel.main_loop().total() / weights_per_thread
            cells.append(f"{count:.1f} ({registers} registers{', spills' * bool(spilled)}) |")
        print(f"| {name} |", *cells, flush=True)


if __name__ == "__main__":
    main()
