"""Random weights in GLM-4-Voice's shape, in int4: peak memory, and decode against bandwidth.

Writes 19 GB to a temporary folder, and removes it.
"""

import argparse
import json
import shutil
import statistics
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import psutil
import torch
from safetensors.torch import save_file
from transformers import AutoTokenizer, GlmConfig, GlmForCausalLM

from worker import GenerateRequest, ModelWorker
from worker.kernels import quantize
from worker.kernels.library import Kernels, anonymous_memory, library_path
from worker.kernels.matrix import NativeMatrix
from worker.options import DEFAULT_MODEL

_WIDTH, _FFN, _VOCABULARY = 4096, 13696, 168960
_DISK = 21e9


def write_checkpoint(folder: Path) -> None:
    config = GlmConfig(vocab_size=_VOCABULARY, max_position_embeddings=8192, dtype="bfloat16")
    config.save_pretrained(folder)
    AutoTokenizer.from_pretrained(DEFAULT_MODEL).save_pretrained(folder)
    with torch.device("meta"):
        shapes = {name: p.shape for name, p in GlmForCausalLM(config).named_parameters()}
    noise = (torch.randn(_VOCABULARY * _WIDTH + len(shapes) * 64) * 0.01).bfloat16()
    for index, (name, shape) in enumerate(shapes.items()):
        values = noise[index * 64 :][: shape.numel()].view(shape)
        save_file({name: values + 1 if "norm" in name else values}, folder / f"{name}.safetensors")
    listing = {"metadata": {}, "weight_map": {name: f"{name}.safetensors" for name in shapes}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(listing))


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def bandwidth() -> float:
    """The best of several sums over 2 GB, on all threads, with the pages that weights get."""
    values = torch.from_numpy(anonymous_memory(2 << 30, huge=True).view(np.float32)).fill_(1)
    return values.nbytes / min(seconds(values.sum) for _ in range(5))


def compare_quantisers() -> None:
    path, weight = library_path(), (torch.randn(_FFN, _WIDTH) * 0.01).bfloat16()
    assert path is not None
    kernels, bnb = Kernels(path, threads=torch.get_num_threads()), quantize.bitsandbytes_functions()
    for name, work in (
        ("ours", lambda: NativeMatrix(kernels, weight, quantize.nf4(weight))),
        (
            "bitsandbytes",
            lambda: bnb.quantize_4bit(weight, quant_type="nf4", compress_statistics=True),
        ),
    ):
        print(f"NF4 of one layer, {name}: {min(seconds(work) for _ in range(3)):.3f} s")


def serve(folder: Path) -> None:
    peak, done = 0, threading.Event()

    def watch() -> None:
        nonlocal peak
        while not done.wait(0.05):
            memory = psutil.Process().memory_info()
            peak = max(peak, memory.rss - memory.shared)

    threading.Thread(target=watch, daemon=True).start()
    start = time.perf_counter()
    with ModelWorker(folder, "int4", "cpu") as worker:
        print(f"loaded in {time.perf_counter() - start:.0f} s, on the {worker.info.runner} runner")
        rates = []
        for first in range(3):
            request = GenerateRequest(input_ids=[first] * 64, max_new_tokens=17, ignore_eos=True)
            arrivals = [time.perf_counter() for _ in worker.generate(request)]
            rates.append(16 / (arrivals[-1] - arrivals[0]))
        done.set()
        read = worker.info.weight_bytes - 2 * _VOCABULARY * _WIDTH  # all but the embedding
    rate, limit = statistics.median(rates), bandwidth()
    print(f"peak anonymous memory {peak / 1e9:.2f} GB; {rate:.2f} tokens/s")
    print(f"weights read at {read * rate / 1e9:.1f} GB/s, of {limit / 1e9:.1f} GB/s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", default=tempfile.gettempdir(), help="where there is room")
    root = parser.parse_args().folder
    if shutil.disk_usage(root).free < _DISK:
        raise SystemExit(f"{root} needs {_DISK / 1e9:.0f} GB free")
    with tempfile.TemporaryDirectory(dir=root) as folder:
        write_checkpoint(Path(folder))
        serve(Path(folder))
    compare_quantisers()


if __name__ == "__main__":
    main()
