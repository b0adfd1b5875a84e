"""A reply stops where the template ends it, whichever EOS token the checkpoint's files name."""

import pytest

from tests.templates import CALL_TEMPLATES
from worker.inputs.chat_template import ChatTemplate

CONTROL_TOKENS = [
    "<go>",
    "<head>",
    "<end>",
    "<eos>",
    "<wait>",
    "<user>",
    "<assistant>",
    "<tool>",
    "User",
]
WRITE_CALLS = "{% for c in m.tool_calls %}{{ c.function | tojson }}{% endfor %}"
GENERATION_PROMPT = "<go>assistant<head>"


def make_template(
    closing, opening="<go>{{ m.role }}<head>", generation_prompt=GENERATION_PROMPT, final_text=""
):
    """Return a template. It writes `final_text` last if it adds no generation prompt."""
    return (
        f"{{% for m in messages %}}{opening}{{{{ m.content }}}}{WRITE_CALLS}{closing}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{generation_prompt}{{% else %}}{final_text}{{% endif %}}"
    )


# Each case has a template, and the tokens other than <eos> that should end its replies.
CASES = {
    "the EOS token": (make_template("<eos>"), set()),
    "another token": (make_template("<end>\n"), {"<end>"}),
    "a tag that is no token": (make_template("<|over|>\n"), {"<|over|>"}),
    "EOS only after the last turn": (make_template("<end>\n", final_text="<eos>"), {"<end>"}),
    "a reply is always opened": (make_template("<end>", final_text=GENERATION_PROMPT), {"<end>"}),
    "calls end in their own way": (
        make_template("{{ '<wait>' if m.tool_calls else '<end>' }}"),
        {"<end>", "<wait>"},
    ),
    "the next role ends a reply": (
        make_template("", "<{{ m.role }}>", "<assistant>"),
        {"<user>", "<tool>"},
    ),
    "a word that is an added token": (
        make_template("\n", "{{ m.role | capitalize }}: ", "Assistant:"),
        set(),
    ),
    "it also starts a call": (
        make_template("<end>", "<go>{{ m.role }}<head>{{ '<end>call<head>' if m.tool_calls }}"),
        set(),
    ),
    "it also ends reasoning": (
        make_template(
            "<end>", "<go>{% if m.thinking %}{{ m.thinking }}<end><go>{% endif %}", "<go>"
        ),
        set(),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_tokens_that_end_a_reply(name):
    source, expected_tokens = CASES[name]
    template = ChatTemplate(source, {}, ["<eos>"], CONTROL_TOKENS)
    assert template.end_of_turn_tokens == expected_tokens


@pytest.mark.parametrize("shape", CALL_TEMPLATES)
def test_no_tag_of_a_call_or_of_reasoning_ends_a_reply(shape):
    control_tokens = [
        "<|im_start|>",
        "<|im_end|>",
        "<repo_name>",
        "<file_sep>",
        "<gh_stars>",
        "</call>",
    ]
    template = ChatTemplate(CALL_TEMPLATES[shape], {}, ["<|endoftext|>"], control_tokens)
    assert template.end_of_turn_tokens == {"<|im_end|>"}
