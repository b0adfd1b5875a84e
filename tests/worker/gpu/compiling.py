"""Compile, for a GPU that is not there, the kernels that real launches ask for."""

import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from tests.worker.gpu.parts import RECURRENT_KINDS, random_decoder, random_recurrent_decoder
from worker.runners.backends.torch.kernel_selection import KernelTrials
from worker.runners.backends.triton import attention as triton_attention
from worker.runners.backends.triton import elementwise as triton_rows
from worker.runners.backends.triton import recurrent as triton_recurrent

# Of a block, in bytes. Code for sm_80 is the same on sm_86 and sm_89, which have the least.
SHARED_MEMORY = {75: 64 << 10, 80: 99 << 10, 90: 227 << 10}
PLAIN = {"alibi": False, "cap": 0, "window": 0, "clip": 0, "q_norm": None, "bias": None}
GLM = {**PLAIN, "kv": 2, "group": 16, "dim": 128, "turned": 64, "adjacent": True, "width": 4096}
EVERYTHING = {"alibi": True, "cap": 2.0, "window": 33, "centred": True, "adjacent": False}


def main(capability):
    target, compiled, run = GPUTarget("cuda", capability, 32), {}, JITFunction.run
    driver = SimpleNamespace(
        get_current_target=lambda: target, get_current_device=int, get_current_stream=int
    )
    triton.runtime.driver.set_active(driver)

    def only_compile(function, *args, **options):
        kernel = run(function, *args, **{**options, "warmup": True})
        compiled[kernel.hash] = kernel

    JITFunction.run, KernelTrials._require_close, triton_attention._cores = (
        only_compile,
        lambda *_: None,
        lambda _: 99,
    )
    half = torch.float16 if capability < 80 else torch.bfloat16
    for seed, dtype, given in (
        (0, half, {**GLM, "activated": 0}),
        (1, torch.float16, {**EVERYTHING, "dim": 256, "turned": 256, "activated": None}),
        (2, torch.float32, {**PLAIN, "dim": 80, "turned": 0}),
    )[: 3 if capability == 80 else 2]:  # float32 is slow to compile, and alike on all
        trials = KernelTrials(random_decoder(seed, dtype, "cpu", **given))
        trials.add_norm(triton_rows.add_norm)
        trials.activate(triton_rows.activate)
        trials.rope_and_store_kv(triton_rows.rope_and_store_kv)
        trials.attention(triton_attention.PagedAttention)
        before = len(compiled)  # no other lengths or numbers of rows need another kernel
        trials.attention(triton_attention.PagedAttention, [(n, n + 1) for n in range(15, 32)])
        trials.attention(triton_attention.PagedAttention, [(0, 130), (3, 5)])
        assert len(compiled) == before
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
        KernelTrials(hybrid).recurrence(triton_recurrent.ParallelRecurrence)

    names = {kernel.name for kernel in compiled.values()}
    assert names == {
        "_add_norm",
        "_activate",
        "_rope_and_store_kv",
        "_attend",
        "_merge",
        "_convolve",
        "_scan",
    }
    for kernel in compiled.values():
        assert kernel.asm["cubin"]
        assert kernel.metadata.shared <= SHARED_MEMORY[capability], (
            kernel.name,
            kernel.metadata.shared,
        )


if __name__ == "__main__":
    main(int(sys.argv[1]))
