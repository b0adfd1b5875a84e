"""Compare Tokenwell with a running llama-server on one GGUF file: token ids, logits and memory.

    llama-server -m FILE.gguf --port 8080 -t 2 -np 1 --offline &
    python -m bench.gguf_agreement FILE.gguf http://127.0.0.1:8080

Both servers' logits are compared with those of the file's dequantized weights, in float32.
llama-server reports only the likeliest tokens, so each KL divergence takes the rest as one token.
"""

import argparse
import resource
from pathlib import Path
from pydoc_data.topics import topics

import httpx
import psutil
import torch
from torch import Tensor

from tests.oracles import TOPICS, dequantized_model, reference_logits
from tests.served_logits import served_logits
from worker import ModelWorker
from worker.client import EngineClient
from worker.options import format_size
from worker.request_types.messages import Conversation

_PASSAGE_TOKENS = 128
_TOP_TOKENS = 100
_TEXTS = [
    "  leading spaces,\ttabs\r\nand lines\n\n\n ",
    "Steps:\n\n1. It's 20481 or 3.14159, I'LL say\n\n2. x<=y",
    "naïve café — 東京タワー 🦙👩‍🔬 привет مرحبا नमस्ते",
    'def f(x):\n        return {"a": x ** 2}  # squared',
    *topics.values(),
]
_CHATS = [[{"role": "user", "content": text}] for text in _TEXTS[:4]] + [
    [
        {"role": "system", "content": "Answer briefly."},
        {"role": "user", "content": "Name a river."},
        {"role": "assistant", "content": "The Nile."},
        {"role": "user", "content": "And 2 more?"},
    ]
]


def compare_ids(worker: ModelWorker, peer: httpx.Client) -> list[list[int]]:
    """Print how many texts and chats get the same ids, and return some passages' ids."""

    def peer_ids(text: str, *, add_special: bool) -> list[int]:
        body = {"content": text, "add_special": add_special, "parse_special": True}
        return list(peer.post("/tokenize", json=body).raise_for_status().json()["tokens"])

    assert isinstance(worker.client, EngineClient)
    processor = worker.client._input_processor
    encode = processor.tokenizer.hf_tokenizer.encode
    equal_texts = sum(encode(text) == peer_ids(text, add_special=True) for text in _TEXTS)
    equal_chats = 0
    for messages in _CHATS:
        prompt = peer.post("/apply-template", json={"messages": messages}).json()["prompt"]
        conversation = Conversation.model_validate({"messages": messages})
        ours = processor.renderer.encode(conversation, max_model_len=None)
        equal_chats += ours == peer_ids(prompt, add_special=True)
    print(f"Same ids: {equal_texts} of {len(_TEXTS)} texts, {equal_chats} of {len(_CHATS)} chats")
    passages = [" ".join(topics[name].replace("*", "").split()) for name in TOPICS]
    return [encode(passage)[:_PASSAGE_TOKENS] for passage in passages]


def peer_logprobs(peer: httpx.Client, passages: list[list[int]]) -> tuple[Tensor, Tensor]:
    """Return the ids and log-probabilities of the peer's likeliest tokens at every position."""
    ids = []
    logprobs = []
    for passage in passages:
        for length in range(1, len(passage) + 1):
            body = {"prompt": passage[:length], "n_predict": 1, "n_probs": _TOP_TOKENS}
            body |= {"temperature": 0, "grammar": "root ::= [a-z]"}  # It must sample whole text.
            reply = peer.post("/completion", json=body).raise_for_status().json()
            top = reply["completion_probabilities"][0]["top_logprobs"]
            ids.append([token["id"] for token in top])
            logprobs.append([token["logprob"] for token in top])
    return torch.tensor(ids), torch.tensor(logprobs)


def coarse_kl(expected: Tensor, actual: Tensor) -> float:
    """Return the mean KL divergence, given the log-probabilities of the same few tokens."""

    def with_the_rest(logprobs: Tensor) -> Tensor:
        probabilities = logprobs.double().exp()
        rest = (1 - probabilities.sum(1, keepdim=True)).clamp(min=1e-9)
        return torch.cat([probabilities, rest], 1)

    p = with_the_rest(expected)
    q = with_the_rest(actual)
    return float((torch.xlogy(p, p) - torch.xlogy(p, q)).sum(1).mean())


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("file", type=Path)
    parser.add_argument("url", help="the address of llama-server")
    arguments = parser.parse_args()

    memory_of_imports = psutil.Process().memory_info().rss
    peer = httpx.Client(base_url=arguments.url, timeout=60)
    with ModelWorker(str(arguments.file), "auto", "cpu") as worker:
        peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        print(
            f"Runner: {worker.info.runner}. File: {format_size(arguments.file.stat().st_size)}. "
            f"Memory: {format_size(memory_of_imports)} before loading, {format_size(peak)} at its "
            f"peak, {format_size(psutil.Process().memory_info().rss)} when idle"
        )
        passages = compare_ids(worker, peer)
        ours = served_logits(worker, passages).log_softmax(1)
    ids, theirs = peer_logprobs(peer, passages)
    exact = reference_logits(dequantized_model(arguments.file), passages).log_softmax(1)
    expected = exact.gather(1, ids)
    print(
        f"KL from the dequantized weights, over {len(ids)} tokens: "
        f"Tokenwell {coarse_kl(expected, ours.gather(1, ids)):.5f}, "
        f"llama.cpp {coarse_kl(expected, theirs):.5f}"
    )


if __name__ == "__main__":
    main()
