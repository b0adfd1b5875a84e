"""This first stage of `python -m bench.gpu` is a sample of the kernels' tests, without pytest."""

from functools import partial

import torch

from bench.gpu.cases import Case, run_cases, stage_flags
from bench.gpu.decoders import half_precision
from bench.gpu.random_codes import FORMATS
from tests.worker.gpu import matmul_trials
from tests.worker.gpu.parts import RECURRENT_KINDS, random_decoder, random_recurrent_decoder
from worker.runners.backends.torch.kernel_selection import KernelTrials
from worker.runners.backends.triton import attention, elementwise, recurrent


def try_layer(seed, dtype, device):
    trials = KernelTrials(random_decoder(seed, dtype, device), has_int8_cache=seed == 2)
    trials.add_norm(elementwise.add_norm)
    trials.activate(elementwise.activate)
    trials.rope_and_store_kv(elementwise.rope_and_store_kv)
    trials.attention(attention.PagedAttention)


def try_recurrence(kind, dtype, device):
    KernelTrials(random_recurrent_decoder(0, dtype, device, kind)).recurrence(recurrent.recur)


def cases(device):
    dtypes = [half_precision(device), torch.float16]
    for seed, name in enumerate(FORMATS):
        run = partial(matmul_trials.try_format, name, seed, dtypes[seed % 2], device)
        yield Case(f"the matmul in {name}", run)
    run = partial(matmul_trials.try_bitsandbytes, dtypes[0], device)
    yield Case("the matmul in bitsandbytes' NF4", run, needs=("bitsandbytes",))
    for seed, name in enumerate(["floats", "NF4", "MXFP4", "FP8"]):
        run = partial(matmul_trials.try_experts, name, seed, dtypes[seed % 2], device)
        yield Case(f"grouped experts in {name}", run)
    for seed in range(3):
        run = partial(try_layer, seed, dtypes[seed % 2], device)
        yield Case(f"norms, activation, rotary and attention of random layer {seed}", run)
    for kind in RECURRENT_KINDS:
        yield Case(f"the recurrence of {kind}", partial(try_recurrence, kind, dtypes[0], device))


if __name__ == "__main__":
    run_cases(cases(stage_flags().device))
