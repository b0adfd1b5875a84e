"""Compile, for a GPU that is not there, the kernels that real launches ask for."""

import sys

import torch

from bench.gpu.offline import OfflineCompiler
from bench.gpu.random_codes import FORMATS, random_codes
from tests.worker.gpu.matmul_trials import random_moe
from tests.worker.gpu.parts import RECURRENT_KINDS, random_decoder, random_recurrent_decoder
from worker.model import reference
from worker.quantization.linear.bnb import Nf4Matrix
from worker.quantization.linear.torch_codes import CodedMatrix
from worker.runners.backends.torch.kernel_selection import KernelTrials
from worker.runners.backends.triton import attention as triton_attention
from worker.runners.backends.triton import elementwise as triton_rows
from worker.runners.backends.triton import recurrent as triton_recurrent
from worker.runners.backends.triton.experts import GroupedExperts
from worker.runners.backends.triton.matmul import Matmul

# A block may have so many kilobytes of shared memory.
SHARED_MEMORY = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 120: 99}
PLAIN = {"alibi": False, "cap": 0, "window": 0, "clip": 0, "q_norm": None, "bias": None}
GLM = {**PLAIN, "kv": 2, "group": 16, "dim": 128, "turned": 64, "adjacent": True, "width": 4096}
EVERYTHING = {"alibi": True, "cap": 2.0, "window": 33, "centred": True, "adjacent": False}
ROWS_OF_EACH_TILE = (1, 8, 16, 32, 64)
MAX_SHARED_STORES = 8  # More than this in a matmul's loop would be its weights, and not its scales.


def compile_the_main_job(compiler, half):
    """These are the kernels of GLM-4 in NF4."""
    compile_layer(compiler, random_decoder(0, half, "cpu", **GLM, activated=0))
    compile_matmuls(compiler, Nf4Matrix.from_floats(torch.randn(64, 13696), half), half)
    compile_experts(compiler, "NF4", half)


def compile_the_rest(compiler, half):
    shape = {**EVERYTHING, "dim": 256, "turned": 256, "activated": None}
    compile_layer(compiler, random_decoder(1, torch.float16, "cpu", **shape))
    compile_layer(compiler, random_decoder(2, torch.float32, "cpu", **PLAIN, dim=80, turned=0))
    for seed in (3, 4):
        KernelTrials(random_decoder(seed, half, "cpu")).activate(triton_rows.activate)
    clamped = random_decoder(0, half, "cpu", activated=0, clamped=True)
    KernelTrials(clamped).activate(triton_rows.activate)
    # These are the heads of Gemma 4's full attention, and those of DeepSeek's latent attention.
    for dim in (512, 576):
        wide = random_decoder(0, half, "cpu", **PLAIN, kv=1, group=16, dim=dim)
        KernelTrials(wide).attention(triton_attention.PagedAttention)
    trials = KernelTrials(random_decoder(0, half, "cpu", **GLM), has_int8_cache=True)
    trials.rope_and_store_kv(triton_rows.rope_and_store_kv)
    trials.attention(triton_attention.PagedAttention)
    for kind in RECURRENT_KINDS:
        hybrid = random_recurrent_decoder(0, half, "cpu", kind, key_dim=128, value_dim=128)
        KernelTrials(hybrid).recurrence(triton_recurrent.recur)
    for index, name in enumerate(FORMATS):
        dtype = (half, torch.float16)[index % 2]
        matrix = CodedMatrix(random_codes(name, 64, 3072), torch.device("cpu"), dtype)
        compile_matmuls(compiler, matrix, dtype)
    for name, dtype in (("floats", half), ("floats", torch.float32), ("MXFP4", half)):
        compile_experts(compiler, name, dtype)


def compile_layer(compiler, decoder):
    trials = KernelTrials(decoder)
    trials.add_norm(triton_rows.add_norm)
    trials.activate(triton_rows.activate)
    trials.rope_and_store_kv(triton_rows.rope_and_store_kv)
    trials.attention(triton_attention.PagedAttention)
    before = len(compiler.kernels)  # No other lengths or numbers of rows need another kernel.
    trials.attention(triton_attention.PagedAttention, [(n, n + 1) for n in range(15, 32)])
    trials.attention(triton_attention.PagedAttention, [(0, 130), (3, 5)])
    assert len(compiler.kernels) == before


def compile_matmuls(compiler, matrix, dtype):
    matmul = Matmul([matrix.device_weight()], dtype)

    def launch_each(row_counts):
        for rows in row_counts:
            for launch in matmul.launches(rows):
                matmul(torch.empty(rows, matrix.shape[1], dtype=dtype), launch)

    launch_each(ROWS_OF_EACH_TILE)
    before = len(compiler.kernels)
    launch_each((2, 13, 48, 999))
    assert len(compiler.kernels) == before


def compile_experts(compiler, name, dtype):
    moe, _ = random_moe(name, 0, dtype, "cpu", width=1024, num_experts=3)
    grouped = GroupedExperts(moe, dtype, reference.activate)
    for num_tokens in (1, 200):
        weights, expert_ids = torch.rand(num_tokens, 3).topk(moe.top_k)
        grouped(torch.empty(num_tokens, 1024, dtype=dtype), expert_ids, weights)


def main(architecture, everything):
    compiler = OfflineCompiler(architecture)
    KernelTrials._require_close = lambda *_: None
    half = torch.float16 if architecture < 80 else torch.bfloat16
    compile_the_main_job(compiler, half)
    for kernel in compiler.kernels.values():
        if kernel.name in ("multiply", "_attend") and architecture >= 80:
            assert kernel.uses_mma, kernel.name
        if kernel.name == "multiply" and architecture >= 80:
            assert kernel.main_loop()["STS"] <= MAX_SHARED_STORES
    names = {"_add_norm", "_activate", "_rope_and_store_kv", "_attend", "_merge"}
    names |= {"multiply", "_sum_splits", "_sort_pairs"}
    if everything:
        compile_the_rest(compiler, half)
        names |= {"_convolve", "_scan"}

    assert {kernel.name for kernel in compiler.kernels.values()} == names
    faults = []
    for index, kernel in enumerate(compiler.kernels.values()):
        _, spilled_bytes = kernel.registers_and_spilled_bytes()
        if spilled_bytes or kernel.shared_bytes > SHARED_MEMORY[architecture] << 10:
            faults.append((index, kernel.name, spilled_bytes, kernel.shared_bytes))
    assert not faults, faults


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2] == "everything")
