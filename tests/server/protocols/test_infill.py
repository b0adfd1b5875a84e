"""`suffix` makes a fill-in-the-middle prompt, from whichever such tokens the model has."""

import shutil

import pytest
from transformers import AutoTokenizer

from tests.live import serving

PREFIX, SUFFIX = "def add(a, b):\n    total =", "\n    return total\n"


@pytest.mark.parametrize(
    ("tokens", "layout"),
    [
        (["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"], "{0}{prefix}{1}{suffix}{2}"),
        (["[PREFIX]", "[SUFFIX]"], "{1}{suffix}{0}{prefix}"),
    ],
)
def test_the_prompt_has_the_models_own_layout(tiny_llama, tmp_path, tokens, layout):
    shutil.copytree(tiny_llama, tmp_path, dirs_exist_ok=True)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    tokenizer.add_tokens(tokens, special_tokens=True)
    tokenizer.save_pretrained(tmp_path)
    expected = tokenizer.encode(layout.format(*tokens, prefix=PREFIX, suffix=SUFFIX))
    with serving(tmp_path) as live:
        prompts = []
        live.tap.before = lambda chunks: prompts.append(list(chunks[0].token_ids))
        live.tap.say([*tokenizer.encode("x", add_special_tokens=False), tokenizer.vocab[tokens[0]]])
        [choice] = live.post("/v1/completions", prompt=PREFIX, suffix=SUFFIX).json()["choices"]
    assert prompts[0] == expected
    assert (choice["text"].strip(), choice["finish_reason"]) == ("x", "stop")


def test_a_model_without_such_tokens_refuses_a_suffix(server):
    response = server.post("/v1/completions", prompt=PREFIX, suffix=SUFFIX)
    assert response.status_code == 400
    assert "fill-in-the-middle" in response.text


@pytest.mark.slow
@pytest.mark.extended
def test_granite_reads_the_suffix():
    with serving("ibm-granite/granite-4.0-350m") as live:
        for module, call in (("json", "dumps(1)"), ("random", "randint(1, 6)")):
            body = {"prompt": "import", "suffix": f"\n\nprint({module}.{call})\n", "max_tokens": 1}
            [choice] = live.post("/v1/completions", **body, temperature=0).json()["choices"]
            assert choice["text"] == f" {module}"
