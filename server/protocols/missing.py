"""What to tell a client that asks for a route which this server does not have."""

import difflib
from collections.abc import Iterable

_NOT_OLLAMA = "This server does not speak Ollama's API: use the client's OpenAI mode, with"
_ONLY_GENERATES = "This server only generates text:"

# Routes of Ollama, llama.cpp, vLLM, SGLang, TGI, KoboldCpp, LM Studio, OpenAI and Anthropic.
# Each stands for the paths below it too, with or without /v1 before it.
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
        "Adapters are loaded when the server starts. /v1/models lists them, and a request's "
        "`model` chooses one."
    ),
    ("/completion", "/api/v1/generate", "/api/extra/generate", "/invocations"): (
        "Use /v1/completions for a raw prompt, or /v1/chat/completions for messages."
    ),
    ("/complete",): "Use /v1/messages.",
    ("/infill", "/fim"): (
        "Write the model's own fill-in-the-middle tokens into the prompt of /v1/completions."
    ),
    ("/apply-template", "/chat_tokenize", "/responses/input_tokens"): (
        "/tokenize takes messages and counts their tokens, and /detokenize gives their text."
    ),
    ("/batches", "/files", "/uploads", "/messages/batches"): (
        "There is no batch or file API. Send the requests at the same time to "
        "/v1/chat/completions or /v1/messages, and the server batches them."
    ),
    ("/responses/compact",): "Let the client summarise its history through /v1/responses.",
    ("/responses/*", "/conversations", "/threads", "/assistants", "/vector_stores"): (
        "This server stores nothing: send the whole conversation to /v1/responses each time."
    ),
    ("/embeddings", "/embedding", "/embed", "/api/embed", "/api/embeddings", "/pooling"): (
        f"{_ONLY_GENERATES} embeddings need an embedding server."
    ),
    ("/rerank", "/reranking", "/score", "/classify", "/moderations"): (
        f"{_ONLY_GENERATES} to score a text, give /v1/completions `echo` and `logprobs`."
    ),
    ("/audio", "/images", "/videos", "/realtime"): (
        f"{_ONLY_GENERATES} it has no routes for sound or pictures."
    ),
    ("/slots", "/load"): "/metrics has the load.",
    ("/ping", "/healthz", "/readyz", "/health_generate"): "Use /health.",
}


def advice_for(path: str, routes: Iterable[str]) -> str:
    """Return a sentence that says what to use in place of `path`. `routes` are those served."""
    plain = path[:100].removeprefix("/v1").rstrip("/")
    for foreign_routes, advice in _ADVICE.items():
        for route in foreign_routes:
            if plain == route or plain.startswith(route.removesuffix("/*") + "/"):
                return advice
    nearest = difflib.get_close_matches(path[:100], routes, 1, 0.75)
    return f"Did you mean {nearest[0]}?" if nearest else "/docs lists them."
