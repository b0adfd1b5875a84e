"""These test /v1/embeddings and /v1/rerank, on a server that has several models."""

import numpy as np
import pytest
import tiktoken
from langchain_openai import OpenAIEmbeddings
from openai import OpenAI
from prometheus_client.parser import text_string_to_metric_families

from tests.live import serving
from tests.pooling_models import TEXTS, save_embedder, save_reranker

QUERY = "How deep is it?"
LONG = "well " * 200
MODELS_FILE = """
[[model]]
path = '{embedder}'
name = "mean"

[[model]]
path = '{chat}'
name = "chat"
max-model-len = 64

[[model]]
path = '{reranker}'
name = "ranker"

[[model]]
path = '{embedder}'
name = "first-token"
pooling = "cls"
"""


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    embedder, reranker = tmp_path_factory.mktemp("embedder"), tmp_path_factory.mktemp("reranker")
    return embedder, save_embedder(embedder), reranker, save_reranker(reranker)


@pytest.fixture(scope="module")
def vectors(models):
    return models[1].encode(TEXTS)


@pytest.fixture(scope="module")
def live(models, small_llama, tmp_path_factory):
    file = tmp_path_factory.mktemp("config") / "models.toml"
    file.write_text(MODELS_FILE.format(embedder=models[0], reranker=models[2], chat=small_llama))
    with serving(None, models_config=file, max_inputs=10) as server:
        yield server


def embed(live, **body):
    response = live.post("/v1/embeddings", **body)
    assert response.status_code == 200, response.text
    return np.array([item["embedding"] for item in response.json()["data"]])


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4)


def test_openais_client_gets_each_form_of_input(live, vectors):
    client = OpenAI(base_url=f"{live.url}/v1", api_key="unused")
    ids = [live.post("/tokenize", model="mean", prompt=text).json()["tokens"] for text in TEXTS]
    for given, expected in [(TEXTS, vectors), (TEXTS[0], vectors[:1]), (ids[0], vectors[:1])]:
        reply = client.embeddings.create(model="mean", input=given)  # It asks for base64.
        assert_close([item.embedding for item in reply.data], expected)
    reply = client.embeddings.create(model="mean", input=ids, encoding_format="float")
    assert_close([item.embedding for item in reply.data], vectors)
    assert (reply.model, reply.usage.prompt_tokens) == ("mean", sum(map(len, ids)))


def test_ids_of_openais_tokenizer_are_never_embedded_as_ours(live, models, monkeypatch):
    ranks = {bytes([byte]): byte for byte in range(256)}
    encoding = tiktoken.Encoding("bytes", pat_str=".", mergeable_ranks=ranks, special_tokens={})
    monkeypatch.setitem(tiktoken.registry.ENCODINGS, "cl100k_base", encoding)
    response = live.post("/v1/embeddings", model="mean", input=[encoding.encode(TEXTS[0])])
    assert response.status_code == 400
    assert "check_embedding_ctx_length=False" in response.text

    with serving(models[0]) as alone:  # LangChain's defaults send ids, and OpenAI's model name.
        embedder = OpenAIEmbeddings(base_url=f"{alone.url}/v1", api_key="unused")
        assert_close(embedder.embed_documents(TEXTS[:1]), models[1].encode(TEXTS[:1]))


@pytest.mark.parametrize("path", ["/v1/rerank", "/v2/rerank", "/rerank"])
def test_rerank_returns_the_best_first(live, models, path):
    scores = models[3].predict([(QUERY, text) for text in TEXTS])
    documents = [{"text": TEXTS[0]}, *TEXTS[1:]]
    results = live.post(path, query=QUERY, documents=documents, top_n=3).json()["results"]
    best = np.argsort(-scores)[:3].tolist()
    assert [result["index"] for result in results] == best
    assert [result["document"]["text"] for result in results] == [TEXTS[index] for index in best]
    assert_close([result["relevance_score"] for result in results], scores[best])
    assert live.post(path, query=QUERY, documents=[]).json()["results"] == []


@pytest.mark.parametrize("asking", [{"truncate": True}, {"truncate_prompt_tokens": -1}])
def test_long_input_is_cut_only_on_request(live, models, asking):
    error = live.post("/v1/embeddings", input=["short", LONG]).json()["error"]
    assert (error["param"], error["code"]) == ("input.1", "context_length_exceeded")
    assert_close(embed(live, input=[LONG * 100], **asking), models[1].encode([LONG]))
    assert live.post("/v1/rerank", query=QUERY, documents=[LONG]).status_code == 400
    [result] = live.post("/v1/rerank", query=QUERY, documents=[LONG], **asking).json()["results"]
    assert_close(result["relevance_score"], models[3].predict((QUERY, LONG)))


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        ("/v1/embeddings", {"input": []}, 400, "empty"),
        ("/v1/embeddings", {"input": ["a", ""]}, 400, "empty"),
        ("/v1/embeddings", {"input": ["a", 3]}, 400, "input"),
        ("/v1/embeddings", {"input": [101, 10**30, 102]}, 400, "not ids"),
        ("/v1/embeddings", {"input": ["a"] * 11}, 400, "--max-inputs"),
        ("/v1/embeddings", {"input": "a", "dimensions": 65}, 400, "only 64"),
        ("/v1/embeddings", {"input": "a", "input_type": "poem"}, 400, "query, document"),
        ("/v1/embeddings", {"input": "a", "model": "chat"}, 400, "cannot embed"),
        ("/v1/embeddings", {"input": "a", "model": "other"}, 404, "first-token"),
        ("/v1/rerank", {"query": "", "documents": ["a"]}, 400, "query"),
        ("/v1/rerank", {"query": "a", "documents": [{"title": "a"}]}, 400, "text"),
        ("/v1/completions", {"prompt": "a", "model": "mean"}, 400, "cannot generate"),
        ("/v1/completions", {"prompt": [5] * 70}, 400, "context holds 64"),
    ],
)
def test_a_bad_request_is_told_its_cause(live, path, body, status, cause):
    response = live.post(path, **body)
    assert response.status_code == status
    assert cause in response.json()["error"]["message"]


def test_a_request_gets_the_model_that_it_names_or_else_the_first_that_can_serve_it(live, vectors):
    assert_close(embed(live, input=TEXTS), vectors)
    assert np.abs(embed(live, input=TEXTS, model="first-token") - vectors).max() > 0.1
    assert live.post("/v1/completions", prompt="a", max_tokens=1).json()["model"] == "chat"
    assert len(live.lines(prompt="a", max_new_tokens=2, ignore_eos=True)) == 2


def test_the_status_routes_know_every_model(live):
    embed(live, input="a", model="first-token")
    tasks = {"mean": "embed", "chat": "generate", "ranker": "rerank", "first-token": "embed"}
    cards = live.client.get("/v1/models").json()["data"]
    assert {card["id"]: card["task"] for card in cards} == tasks
    assert {
        each["name"]: each["task"] for each in live.client.get("/info").json()["models"]
    } == tasks

    families = list(text_string_to_metric_families(live.client.get("/metrics").text))
    assert len(families) == len({family.name for family in families})
    [tokens] = [family for family in families if family.name.endswith(":prompt_tokens")]
    counts = {each.labels["model_name"]: each.value for each in tokens.samples}
    assert counts.keys() == tasks.keys()
    assert counts["first-token"] >= 3


def test_health_names_the_model_that_is_stuck(live, monkeypatch):
    assert live.client.get("/health").status_code == 200
    monkeypatch.setattr(live.server.state.models[2].worker.client._engine, "_step_started_at", -1e9)
    response = live.client.get("/health")
    assert response.status_code == 503
    assert "ranker" in response.json()["reason"]


def test_a_server_without_an_embedder_says_how_to_add_one(server):
    response = server.post("/v1/embeddings", input="a")
    assert response.status_code == 404
    assert "tokenwell serve" in response.text


def test_coheres_limit_cuts_only_the_document(live, models):
    query = TEXTS[4]
    body = {"query": query, "documents": ["The well is deep and cold."], "max_tokens_per_doc": 4}
    [result] = live.post("/v2/rerank", **body).json()["results"]
    assert_close(result["relevance_score"], models[3].predict((query, "The well is deep")))
