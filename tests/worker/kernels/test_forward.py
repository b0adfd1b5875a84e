"""These tests run `NativeModel` on hand-built decoders, for caches, threads and formats."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn import functional

from tests.worker.kernels.test_matmul import INSTRUCTION_SETS, pack
from worker.kernels.library import Kernels, library_path
from worker.kernels.structures import NO_DRAFT
from worker.kv_cache.page_pool import PAGE_SIZE, pages_for
from worker.model.spec import MLP, Attention, Decoder, Heads, Layer, MoE, Projection, Residual
from worker.quantization.linear.tensor import PackedTensor
from worker.runners.backends.native.caches import LayerPages
from worker.runners.backends.native.model import NativeBatch, NativeModel

HIDDEN_SIZE = 64
# There is one head, and it is as wide as the model.
HEADS = Heads(1, 1, HIDDEN_SIZE, HIDDEN_SIZE, HIDDEN_SIZE, 2 * HIDDEN_SIZE, HIDDEN_SIZE)
FLOATS = ("float32", "float32", "float32")

pytestmark = pytest.mark.parametrize("isa", INSTRUCTION_SETS)


def random_decoder(kernels, formats=FLOATS, windows=(0,), num_experts=2, top_k=1):
    """Return a decoder with a layer for each window, whose weights depend on nothing else.

    `formats` are those of q, k and v. The first two are also those of each gate and up.
    """
    torch.manual_seed(0)

    def projection(weight_format="float32", outputs=HIDDEN_SIZE):
        weight = torch.randn(outputs, HIDDEN_SIZE) / HIDDEN_SIZE**0.5
        matrix, _ = pack(kernels, weight, weight_format)
        packed = PackedTensor(matrix, torch.float32, False)
        return Projection("weight", None, HIDDEN_SIZE, outputs, packed, None)

    def mlp():
        return MLP(tuple(map(projection, formats[:2])), projection(), "silu", gate_half=0)

    residual = Residual(pre_norm=None, post_norm=None)
    layers = []
    for window in windows:
        qkv = tuple(map(projection, formats))
        attention = Attention(qkv, projection(), HEADS, scale=0.125, sliding_window=window)
        router = projection(outputs=num_experts)
        experts = tuple(mlp() for _ in range(num_experts))
        moe = MoE(router, experts, top_k=top_k, sigmoid=True, renormalize=False)
        layers.append(Layer(attention, residual, mlp(), moe, residual, parallel=True))
    return Decoder(projection(), tuple(layers), None, projection())


def cache_of_nans(num_pages, group=0):
    """Return a cache that is large enough for float32, and reads as NaN in every type."""
    page_bytes = 2 * PAGE_SIZE * HIDDEN_SIZE * 4
    return LayerPages(np.full((1, num_pages, page_bytes), 0xFF, np.uint8), group)


def forward(model, embeddings, first_position, page_tables):
    """Run one chunk, and return its hidden states."""
    hidden = embeddings.copy()
    no_angles = np.empty((len(hidden), 0), np.float32)
    chunk_table = np.array([[0, len(hidden), first_position, 0, 0, 0, NO_DRAFT]], np.int32)
    model.forward(NativeBatch(hidden, no_angles, chunk_table, np.array(page_tables, np.int32)))
    return hidden


def random_embeddings(num_tokens):
    return np.random.default_rng(0).standard_normal((num_tokens, HIDDEN_SIZE), np.float32)


@pytest.mark.parametrize("kv_cache_dtype", ["float32", "float16", "int8"])
@pytest.mark.parametrize("window", [1, 5, 16, 70])
@pytest.mark.parametrize("chunk_size", [1, 23])
def test_a_window_layer_ignores_pages_before_its_window(isa, kv_cache_dtype, window, chunk_size):
    kernels = Kernels(library_path(), isa)
    decoder = random_decoder(kernels, windows=(0, window))
    embeddings = random_embeddings(150)
    num_pages = pages_for(len(embeddings))
    full_table = list(range(num_pages))
    caches = [cache_of_nans(num_pages), cache_of_nans(num_pages)]
    model = NativeModel(decoder, kernels, caches, kv_cache_dtype)
    expected = forward(model, embeddings, 0, [full_table])

    # The window layer gets a group and a number of pages of its own. Its page 0 stays NaN.
    caches = [cache_of_nans(num_pages), cache_of_nans(num_pages + 1, group=1)]
    model = NativeModel(decoder, kernels, caches, kv_cache_dtype)
    window_table = np.arange(num_pages, 0, -1)
    for start in range(0, len(embeddings), chunk_size):
        rows = slice(start, start + chunk_size)
        window_table[: max(0, start - window + 1) // PAGE_SIZE] = 0
        hidden = forward(model, embeddings[rows], start, [full_table, window_table])
        assert np.array_equal(hidden, expected[rows])


@pytest.mark.parametrize(
    "formats",
    [("int8", "float32", "int8"), ("float16", "int8", "nf4"), ("nf4", "bfloat16", "float32")],
    ids="-".join,
)
def test_projections_of_one_input_may_differ_in_format(isa, formats):
    kernels = Kernels(library_path(), isa, threads=3)
    embeddings = random_embeddings(PAGE_SIZE)
    decoder = random_decoder(kernels, formats)
    model = NativeModel(decoder, kernels, [cache_of_nans(1)], "float32")
    hidden = forward(model, embeddings, 0, [[0]])

    # The expected states come from multiplying by each matrix alone.
    x = torch.from_numpy(embeddings)

    def project(projection, inputs=x):
        return model.weights.packed(projection).multiply(inputs)

    def run_mlp(mlp):
        gate, up = map(project, mlp.up)
        return project(mlp.down, functional.silu(gate) * up)

    [layer] = decoder.layers
    queries, keys, values = map(project, layer.mixer.qkv)
    attended = functional.scaled_dot_product_attention(queries, keys, values, is_causal=True)
    weights, expert_ids = project(layer.moe.router).sigmoid().max(1, keepdim=True)
    first_expert, second_expert = map(run_mlp, layer.moe.experts)
    routed = weights * torch.where(expert_ids == 0, first_expert, second_expert)
    expected = x + project(layer.mixer.out, attended) + run_mlp(layer.mlp) + routed
    torch.testing.assert_close(torch.from_numpy(hidden), expected, atol=1e-4, rtol=0)


def run_in_chunks(decoder, isa, threads, embeddings, chunk_ends, kv_cache_dtype="float32"):
    num_pages = pages_for(len(embeddings))
    kernels = Kernels(library_path(), isa, threads)
    kernels.context.launch = None  # Our own pool sleeps, so it copes with more threads than cores.
    model = NativeModel(decoder, kernels, [cache_of_nans(num_pages)], kv_cache_dtype)
    chunks = []
    for start, end in itertools.pairwise([0, *chunk_ends]):
        chunks.append(forward(model, embeddings[start:end], start, [range(num_pages)]))
    return np.concatenate(chunks)


@pytest.mark.parametrize("kv_cache_dtype", ["float32", "int8"])
@pytest.mark.parametrize("window", [0, 600])
def test_threads_that_split_a_long_context_change_no_bit(isa, kv_cache_dtype, window):
    decoder = random_decoder(Kernels(library_path(), isa), windows=(window,))
    embeddings = random_embeddings(1200)
    expected = run_in_chunks(decoder, isa, 1, embeddings, [1200], kv_cache_dtype)
    # The short chunks lie before, across and after the ends of segments.
    chunk_ends = [510, 511, 514, 515, 1022, 1025, 1110, 1113, 1199, 1200]
    actual = run_in_chunks(decoder, isa, 7, embeddings, chunk_ends, kv_cache_dtype)
    assert np.isfinite(expected).all()
    assert np.array_equal(actual, expected)


@pytest.mark.parametrize(("kv_cache_dtype", "tolerance"), [("float32", 1e-4), ("int8", 0.1)])
def test_attention_over_several_segments_is_that_of_torch(isa, kv_cache_dtype, tolerance):
    decoder = random_decoder(Kernels(library_path(), isa))
    layer = replace(decoder.layers[0], mlp=None, moe=None, parallel=False)
    embeddings = 2 * random_embeddings(1100)
    decoder = replace(decoder, layers=(layer,))
    hidden = run_in_chunks(decoder, isa, 2, embeddings, [1099, 1100], kv_cache_dtype)

    x = torch.from_numpy(embeddings)
    queries, keys, values = (x @ projection.weight.T for projection in layer.mixer.qkv)
    attended = functional.scaled_dot_product_attention(queries, keys, values, is_causal=True)
    expected = attended @ layer.mixer.out.weight.T
    errors = (torch.from_numpy(hidden) - x - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.max() < tolerance


@pytest.mark.slow
@pytest.mark.parametrize("formats", [FLOATS, ("nf4", "int8", "int8"), ("int8", "float32", "int8")])
def test_experts_give_the_same_bits_in_one_wave_and_in_several(isa, formats):
    decoder = random_decoder(Kernels(library_path(), isa), formats, num_experts=70, top_k=8)
    embeddings = random_embeddings(100)
    one_by_one = run_in_chunks(decoder, isa, 1, embeddings, range(1, 101))
    # The first chunk's waves end for their number of experts, and the second's for their routes.
    assert np.array_equal(run_in_chunks(decoder, isa, 5, embeddings, [20, 100]), one_by_one)


def test_a_cache_that_is_too_small_is_refused(isa):
    kernels = Kernels(library_path(), isa)
    cache = LayerPages(cache_of_nans(1).memory[..., :-1], group=0)
    with pytest.raises(ValueError, match="is too small"):
        NativeModel(random_decoder(kernels), kernels, [cache], "float32")
