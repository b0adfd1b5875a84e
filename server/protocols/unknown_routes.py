"""This module tells a client that asks for a route which does not exist what to use instead."""

import difflib
from collections.abc import Iterable

_MAX_PATH_LENGTH = 100  # Only this much of a path is compared, to bound the work.
_NOT_OLLAMA = "This server does not speak Ollama's API: use the client's OpenAI mode, with"

# The keys are routes of Ollama, llama.cpp, vLLM, SGLang, TGI, KoboldCpp, LM Studio, OpenAI and
# Anthropic. Each also stands for the paths below it, with or without /v1 before it. A route that
# ends in /* stands only for the paths below it.
_ADVICE = {
    ("/api/chat",): f"{_NOT_OLLAMA} /v1/chat/completions.",
    ("/api/generate",): (
        f"{_NOT_OLLAMA} /v1/chat/completions, which applies the chat template as this route does. "
        "For a raw prompt, use /v1/completions."
    ),
    ("/api/tags", "/api/ps"): f"{_NOT_OLLAMA} /v1/models.",
    ("/api/show", "/api/version", "/version", "/props", "/get_model_info", "/get_server_info"): (
        "/info describes the model and the server."
    ),
    ("/api/pull", "/api/create", "/api/copy", "/api/delete", "/api/push"): (
        "The model is chosen when the server starts, with --model-path."
    ),
    ("/load_lora_adapter", "/unload_lora_adapter", "/lora-adapters"): (
        "Use /v1/load_lora_adapter and /v1/unload_lora_adapter. /v1/models lists the adapters, and "
        "a request's `model` chooses one."
    ),
    ("/completion", "/api/v1/generate", "/api/extra/generate", "/invocations"): (
        "Use /v1/completions for a raw prompt, or /v1/chat/completions for messages."
    ),
    ("/complete",): "Use /v1/messages.",
    ("/infill", "/fim"): "Use /v1/completions, with `prompt` and `suffix`.",
    ("/apply-template", "/chat_tokenize", "/responses/input_tokens"): (
        "/tokenize takes messages and counts their tokens, and /detokenize gives their text."
    ),
    ("/batches", "/files", "/uploads", "/messages/batches"): (
        "There is no batch or file API. `tokenwell batch` runs such a file. Or send the requests "
        "at the same time to /v1/chat/completions or /v1/messages, and the server batches them."
    ),
    ("/responses/compact",): "Let the client summarise its history through /v1/responses.",
    ("/responses/*", "/conversations", "/threads", "/assistants", "/vector_stores"): (
        "This server stores nothing: send the whole conversation to /v1/responses each time."
    ),
    ("/embeddings", "/embedding", "/embed", "/api/embed", "/api/embeddings", "/pooling"): (
        "Use /v1/embeddings."
    ),
    ("/reranking", "/score"): "Use /v1/rerank.",
    ("/classify", "/moderations"): "To score a text, give /v1/completions `echo` and `logprobs`.",
    ("/audio", "/images", "/videos", "/realtime"): (
        "This server has no routes that make sound or pictures."
    ),
    ("/slots", "/load"): "/metrics has the load.",
    ("/ping", "/healthz", "/readyz", "/health_generate"): "Use /health.",
}


def advice_for(path: str, served_routes: Iterable[str]) -> str:
    """Return a sentence that says what to use in place of `path`."""
    path = path[:_MAX_PATH_LENGTH]
    unversioned_path = path.removeprefix("/v1").rstrip("/")
    for foreign_routes, advice in _ADVICE.items():
        for route in foreign_routes:
            # A route matches itself and its subpaths. With "/*", it matches only the subpaths.
            subpath_prefix = route.removesuffix("/*") + "/"
            if unversioned_path == route or unversioned_path.startswith(subpath_prefix):
                return advice

    if matches := difflib.get_close_matches(path, served_routes, n=1, cutoff=0.75):
        return f"Did you mean {matches[0]}?"
    return "See /docs for the available routes."
