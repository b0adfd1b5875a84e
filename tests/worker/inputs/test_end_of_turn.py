"""A reply stops where the template ends it, whichever EOS token the checkpoint's files name."""

import pytest

from tests.templates import SHAPES
from worker.inputs.chat_template import ChatTemplate

CONTROL = ["<go>", "<head>", "<end>", "<eos>", "<wait>", "<user>", "<assistant>", "<tool>", "User"]
CALLS = "{% for c in m.tool_calls %}{{ c.function | tojson }}{% endfor %}"
OPEN = "<go>assistant<head>"


def template(closing, opening="<go>{{ m.role }}<head>", prompt=OPEN, otherwise=""):
    return (
        f"{{% for m in messages %}}{opening}{{{{ m.content }}}}{CALLS}{closing}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{prompt}{{% else %}}{otherwise}{{% endif %}}"
    )


CASES = {
    "the EOS token": (template("<eos>"), set()),
    "another token": (template("<end>\n"), {"<end>"}),
    "a tag that is no token": (template("<|over|>\n"), {"<|over|>"}),
    "EOS only after the last turn": (template("<end>\n", otherwise="<eos>"), {"<end>"}),
    "a reply is always opened": (template("<end>", otherwise=OPEN), {"<end>"}),
    "calls end in their own way": (
        template("{{ '<wait>' if m.tool_calls else '<end>' }}"),
        {"<end>", "<wait>"},
    ),
    "the next role ends a reply": (
        template("", "<{{ m.role }}>", "<assistant>"),
        {"<user>", "<tool>"},
    ),
    "a word that is an added token": (
        template("\n", "{{ m.role | capitalize }}: ", "Assistant:"),
        set(),
    ),
    "it also starts a call": (
        template("<end>", "<go>{{ m.role }}<head>{{ '<end>call<head>' if m.tool_calls }}"),
        set(),
    ),
    "it also ends a thought": (
        template("<end>", "<go>{% if m.thinking %}{{ m.thinking }}<end><go>{% endif %}", "<go>"),
        set(),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_tokens_that_end_a_reply(name):
    source, ends = CASES[name]
    assert ChatTemplate(source, {}, ["<eos>"], CONTROL).turn_ends == ends


@pytest.mark.parametrize("shape", SHAPES)
def test_no_marker_of_a_call_or_a_thought_ends_a_reply(shape):
    control = ["<|im_start|>", "<|im_end|>", "<repo_name>", "<file_sep>", "<gh_stars>", "</call>"]
    assert ChatTemplate(SHAPES[shape], {}, ["<|endoftext|>"], control).turn_ends == {"<|im_end|>"}
