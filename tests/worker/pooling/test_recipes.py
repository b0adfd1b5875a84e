"""Embedders and rerankers give what sentence-transformers gives for the same checkpoint."""

import json

import numpy as np
import pytest
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.cross_encoder.modules import LogitScore
from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Transformer
from transformers import AutoModelForCausalLM

from tests.pooling_models import TEXTS, save_backbone, save_embedder, save_reranker
from tests.support import EMBEDDER, PATIENCE, RERANKER
from worker import LoadError
from worker.api import EmbeddingRequest, RerankRequest

QUERY = "How deep is it?"
PROMPTS = {"query": "query: ", "document": "a passage of text: "}
OWN_CODE = """
from transformers import BertModel

class Own(BertModel):
    def forward(self, input_ids, attention_mask=None, **options):
        output = super().forward(input_ids, MASK, **options)
        output.last_hidden_state = output.last_hidden_state.flip(-1)
        return output
"""


def embed(worker, texts=TEXTS, **fields):
    request = EmbeddingRequest.parse({"input": texts, **fields})
    return worker.client.submit(request).future.result(PATIENCE)


def rerank(worker, texts=TEXTS, **fields):
    request = RerankRequest.parse({"query": QUERY, "documents": texts, **fields})
    return worker.client.submit(request).future.result(PATIENCE)[:, 0]


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", [EMBEDDER, "intfloat/e5-small-v2"])
@pytest.mark.sweep(every=2)
def test_a_real_embedder(name, load):
    texts = [*TEXTS, "This is longer than any context. " * 100]
    expected = SentenceTransformer(name, device="cpu").encode(texts)
    assert_close(embed(load(name), texts, truncate=True), expected)
    cosines = (embed(load(name, "int8"), texts, truncate=True) * expected).sum(1)
    assert cosines.min() >= 0.99


@pytest.mark.slow
def test_a_real_reranker(load):
    texts = [*TEXTS, "This is longer than any context. " * 100]
    expected = CrossEncoder(RERANKER, device="cpu").predict([(QUERY, text) for text in texts])
    assert_close(rerank(load(RERANKER), texts, truncate=True), expected)


@pytest.mark.parametrize(
    ("kind", "mode"),
    [
        ("bert", "cls"),
        ("bert", ("max", "mean_sqrt_len_tokens")),
        ("xlm-roberta", "mean"),
        ("modernbert", "cls"),
        ("qwen3", "lasttoken"),
        ("llama", "weightedmean"),
    ],
)
def test_each_way_to_pool(kind, mode, tmp_path, load):
    model = save_embedder(tmp_path, kind, mode)
    worker = load(tmp_path)
    assert worker.info.batching
    assert_close(embed(worker), model.encode(TEXTS))


@pytest.mark.parametrize("include_prompt", [True, False])
def test_prompts_dense_layers_and_dimensions(include_prompt, tmp_path, load):
    steps = [Dense(64, 48), Dense(48, 24, bias=False), Normalize()]
    options = {"prompts": PROMPTS, "default_prompt_name": "document"}
    model = save_embedder(tmp_path, steps=steps, include_prompt=include_prompt, **options)
    worker = load(tmp_path)
    assert_close(embed(worker), model.encode(TEXTS))
    assert_close(embed(worker, input_type="search_query"), model.encode_query(TEXTS))
    shortened = model.encode(TEXTS, truncate_dim=8, normalize_embeddings=True)
    assert_close(embed(worker, dimensions=8), shortened)


@pytest.mark.parametrize("kind", ["bert", "qwen3"])
def test_a_classifier_reranks(kind, tmp_path, load):
    model = save_reranker(tmp_path, kind)
    assert_close(rerank(load(tmp_path)), model.predict([(QUERY, text) for text in TEXTS]))


def test_a_causal_model_reranks_by_its_answer(tmp_path, load):
    save_backbone(tmp_path, "qwen3", AutoModelForCausalLM)
    template = "{% for message in messages %}{{ message.role }}: {{ message.content }} {% endfor %}"
    (tmp_path / "chat_template.jinja").write_text(template + "relevant?")
    transformer = Transformer(str(tmp_path), transformer_task="text-generation")
    model = CrossEncoder(modules=[transformer, LogitScore(2748, 2053)], device="cpu")
    model.save(str(tmp_path), create_model_card=False)
    assert_close(rerank(load(tmp_path)), model.predict([(QUERY, text) for text in TEXTS]))


@pytest.mark.parametrize(("mask", "batches"), [("attention_mask", True), ("None", False)])
def test_custom_code_runs_and_is_batched_only_if_padding_is_harmless(mask, batches, tmp_path, load):
    expected = save_embedder(tmp_path).encode(TEXTS)[:, ::-1]
    (tmp_path / "own.py").write_text(OWN_CODE.replace("MASK", mask))
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(
        json.dumps({**config, "auto_map": {"AutoModel": "own.Own"}})
    )
    worker = load(tmp_path)
    assert worker.info.batching == batches
    assert_close(embed(worker), expected)


def test_a_checkpoint_that_does_not_say_how_to_pool_is_never_guessed_at(tmp_path, load):
    expected = save_embedder(tmp_path, mode="cls").encode(TEXTS, normalize_embeddings=True)
    steps = json.loads((tmp_path / "modules.json").read_text())
    (tmp_path / "modules.json").write_text(json.dumps([*steps, {"type": "custom.Step"}]))
    with pytest.raises(LoadError, match=r"custom\.Step"):
        load(tmp_path)
    (tmp_path / "modules.json").unlink()
    with pytest.raises(LoadError, match="--pooling"):
        load(tmp_path, task="embed")
    assert_close(embed(load(tmp_path, pooling="cls")), expected)
