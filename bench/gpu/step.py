"""Time one decode step of a model with GLM-4-Voice's shape, with its lm_head and its sampling."""

import gc
import statistics
import time
from dataclasses import replace
from functools import partial

import torch

from bench.gpu.cases import Case, run_cases, stage_flags
from bench.gpu.decoders import (
    BITSANDBYTES_NF4,
    FLOATS,
    DecoderBuilder,
    Limits,
    Shape,
    build_runner,
    half_precision,
    require_passed,
)
from bench.gpu.machine import measure_bandwidth
from worker.engine.batch import Chunk, ForwardBatch, page_tables_on
from worker.engine.runner import Runner
from worker.kv_cache.page_pool import pages_for
from worker.model.spec import Decoder, Projection, find_parts
from worker.quantization.linear.tensor import PackedTensor
from worker.sampling.metadata import SamplingMetadata, TokenParams
from worker.sequence import SequenceInfo

_GLM = Shape(FLOATS, 4096, 13696, 40, 32, 2, 128, 168960, repeats_weights=True)
_FORMATS = (BITSANDBYTES_NF4, "NF4", "GPTQ and AWQ", "int8")
_TARGET_BANDWIDTH_SHARE = 0.7
_TARGET_SLOWDOWN = 1.6
_BATCH_ROWS = 32
_POSITION = 128
_TIMED_STEPS = 20


def _step_seconds(runner: Runner, num_rows: int, repeats: int) -> float:
    pages = pages_for(_POSITION + 1)
    chunks = []
    for row in range(num_rows):
        tables = page_tables_on(range(row * pages, (row + 1) * pages))
        chunks.append(
            Chunk.of(SequenceInfo([row] * (_POSITION + 1)), _POSITION, page_tables=tables)
        )
    durations = []
    for _ in range(repeats):
        started_at = time.perf_counter()
        logits = runner.run(ForwardBatch(tuple(chunks))).logits
        logits.sample(list(range(num_rows)), [SamplingMetadata(TokenParams())] * num_rows)
        durations.append(time.perf_counter() - started_at)
    return statistics.median(durations)


def _bytes_read_in_a_step(decoder: Decoder) -> int:
    total = 0
    for projection in find_parts((decoder.layers, decoder.lm_head), Projection):
        weight = projection.weight
        total += weight.matrix.nbytes if isinstance(weight, PackedTensor) else weight.nbytes
    return total


@torch.inference_mode()
def measure(shape: Shape, device: str, batch_rows: int, repeats: int) -> str:
    gc.collect()
    bandwidth = measure_bandwidth(device)
    decoder = DecoderBuilder(shape, half_precision(device), [device]).build()
    limits = Limits(batch_rows, _POSITION + 1, batch_rows * pages_for(_POSITION + 1))
    runner, checks = build_runner(decoder, limits)
    one_row = _step_seconds(runner, 1, repeats)
    batch = _step_seconds(runner, batch_rows, repeats)
    share = _bytes_read_in_a_step(decoder) / one_row / bandwidth
    return (
        f"1 row: {1e3 * one_row:.2f} ms, which reads the weights at {share:.0%} of "
        f"{bandwidth / 1e9:.0f} GB/s (the target is {_TARGET_BANDWIDTH_SHARE:.0%}).\n"
        f"{batch_rows} rows: {1e3 * batch:.2f} ms, which is {batch / one_row:.2f} times as long "
        f"(the target is {_TARGET_SLOWDOWN}).\n{require_passed(checks)}"
    )


def main() -> None:
    flags = stage_flags()
    torch.cuda.set_device(flags.device)
    shape = Shape(FLOATS, repeats_weights=True) if flags.rehearse else _GLM
    batch_rows, repeats = (2, 1) if flags.rehearse else (_BATCH_ROWS, _TIMED_STEPS)
    cases = []
    for name in _FORMATS:
        run = partial(
            measure, replace(shape, weight_format=name), flags.device, batch_rows, repeats
        )
        cases.append(Case(name, run, needs=("bitsandbytes",) if name == BITSANDBYTES_NF4 else ()))
    run_cases(cases)


if __name__ == "__main__":
    main()
