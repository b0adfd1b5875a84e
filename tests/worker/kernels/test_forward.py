"""These tests run `NativeModel` on hand-built decoders, for cache groups and mixed formats."""

import numpy as np
import pytest
import torch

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


def random_decoder(kernels, formats=FLOATS, windows=(0,)):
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
        moe = MoE(projection(outputs=2), (mlp(), mlp()), top_k=1, sigmoid=True, renormalize=False)
        layers.append(Layer(attention, residual, mlp(), moe, residual, parallel=True))
    return Decoder(projection(), tuple(layers), None, projection())


def cache_of_nans(num_pages, group=0):
    """Return a cache that is large enough for float32, and reads as NaN in float16 too."""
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


@pytest.mark.parametrize("kv_cache_dtype", ["float32", "float16"])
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
        return project(mlp.down, torch.nn.functional.silu(gate) * up)

    [layer] = decoder.layers
    queries, keys, values = map(project, layer.mixer.qkv)
    attended = torch.nn.functional.scaled_dot_product_attention(
        queries, keys, values, is_causal=True
    )
    weights, expert_ids = project(layer.moe.router).sigmoid().max(1, keepdim=True)
    first_expert, second_expert = map(run_mlp, layer.moe.experts)
    routed = weights * torch.where(expert_ids == 0, first_expert, second_expert)
    expected = x + project(layer.mixer.out, attended) + run_mlp(layer.mlp) + routed
    torch.testing.assert_close(torch.from_numpy(hidden), expected, atol=1e-4, rtol=0)


def test_a_cache_that_is_too_small_is_refused(isa):
    kernels = Kernels(library_path(), isa)
    cache = LayerPages(cache_of_nans(1).memory[..., :-1], group=0)
    with pytest.raises(ValueError, match="is too small"):
        NativeModel(random_decoder(kernels), kernels, [cache], "float32")
