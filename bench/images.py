"""Compare the time to the first token of a prompt with an image, over HTTP and in transformers.

Each round has a new picture, so nothing comes from a cache. The figures are medians.
"""

import argparse
import statistics
import time

import httpx
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from bench.pictures import SMOL_VLM, picture, user_message
from bench.process import server_process

PHOTO_SIZE = (1024, 768)
_QUESTION = "What is in this picture?"


def ask_about_a_picture(url: str, seed: int) -> None:
    body = {"messages": [user_message(picture(seed, PHOTO_SIZE), _QUESTION)], "max_tokens": 1}
    reply = httpx.post(f"{url}/v1/chat/completions", json=body, timeout=None, trust_env=False)
    reply.raise_for_status()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL_VLM)
    parser.add_argument("--dtype", default="int8")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    processor = AutoProcessor.from_pretrained(arguments.model)
    model = AutoModelForImageTextToText.from_pretrained(arguments.model, dtype=torch.float32)
    content = [{"type": "image"}, {"type": "text", "text": _QUESTION}]
    prompt = processor.apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True
    )

    ours, theirs = [], []
    flags = ("--model-path", arguments.model, "--dtype", arguments.dtype, "--device", "cpu")
    with server_process("server", *flags) as server:
        for seed in range(arguments.rounds):
            started_at = time.perf_counter()
            inputs = processor(text=prompt, images=[picture(seed, PHOTO_SIZE)], return_tensors="pt")
            model.generate(**inputs, max_new_tokens=1)
            theirs.append(time.perf_counter() - started_at)
            started_at = time.perf_counter()
            ask_about_a_picture(server.url, seed)
            ours.append(time.perf_counter() - started_at)
    our_time, their_time = statistics.median(ours), statistics.median(theirs)
    print(
        f"{inputs['input_ids'].shape[1]} tokens: transformers in float32 {their_time:.1f} s, "
        f"Tokenwell in {arguments.dtype} {our_time:.1f} s, ratio {our_time / their_time:.2f}"
    )


if __name__ == "__main__":
    main()
