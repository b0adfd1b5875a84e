"""The file of --chat-template gives the bare template, or a message that names its wrapper."""

import json
from pathlib import Path

import pytest

from worker.errors import LoadError
from worker.inputs.renderer import load_chat_template

SOURCE = '{% for m in messages %}<{{ m["role"] }}>\n{{ m.content }}\n{% endfor %}'
TOOL_USE_SOURCE = SOURCE + "{{ tools }}"
JSON_STRING = json.dumps(SOURCE)
NAMED_TEMPLATES = [
    {"name": "default", "template": SOURCE},
    {"name": "tool_use", "template": TOOL_USE_SOURCE},
]


def save_and_read(tmp_path, text, encoding="utf-8"):
    path = tmp_path / "template"
    path.write_bytes(text.encode(encoding))
    return load_chat_template(path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        SOURCE,
        JSON_STRING + "\n",
        json.dumps({"eos_token": "</s>", "chat_template": SOURCE}, indent=2),
    ],
    ids=["Jinja", "a JSON string", "tokenizer_config.json"],
)
def test_a_template_is_unwrapped(tmp_path, text, encoding):
    assert save_and_read(tmp_path, text, encoding) == SOURCE


def test_named_templates_are_read_from_a_list(tmp_path):
    text = json.dumps({"chat_template": NAMED_TEMPLATES})
    assert save_and_read(tmp_path, text) == {"default": SOURCE, "tool_use": TOOL_USE_SOURCE}


@pytest.mark.parametrize(
    "source",
    [
        "{% for m in messages %}{{ m.content + '\\n' }}{% endfor %}",
        "{{ messages | tojson }}",
        '{# Copy this to "chat_template": "..." in the config. #}\n' + SOURCE,
        "'Tis a chat.\n" + SOURCE,
    ],
)
def test_a_template_that_only_looks_wrapped_is_kept(tmp_path, source):
    assert save_and_read(tmp_path, source) == source


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"'{SOURCE}'", "inside quotes"),
        (f'"""{SOURCE}"""\n', "inside quotes"),
        (f"{JSON_STRING},", "inside quotes"),
        (f"```jinja\n{SOURCE}\n```\n", "code fence"),
        (f'"chat_template": {JSON_STRING},', "inside quotes"),
        (f'{{"chat_template": {JSON_STRING},}}', "a key"),
        (f"tokenizer.chat_template = {JSON_STRING}", "an assignment"),
        (JSON_STRING[1:-1], "line breaks"),
        ('{"eos_token": "</s>"}', "is JSON, but"),
        (json.dumps({"chat_template": "Hello."}), "does not write the messages"),
    ],
)
def test_any_other_wrapper_is_refused(tmp_path, text, message):
    with pytest.raises(LoadError, match=message):
        save_and_read(tmp_path, text)


def test_a_template_in_place_of_a_path_is_refused():
    with pytest.raises(LoadError, match="takes a file"):
        load_chat_template(Path(SOURCE))
