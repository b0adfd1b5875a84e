"""Settings come from flags, variables and `.env`, and a mistake in any of them is explained."""

import argparse
import os
import re
import subprocess
import sys

import pytest

from server import VERSION
from server.cli import main
from server.environment import SettingsError
from server.flags import parse_settings
from server.settings import CheckSettings, RaySettings, Settings
from tests.support import ROOT, input_processor_of
from worker import LoadError
from worker.inputs.renderer import load_chat_template
from worker.request_types.messages import Conversation


@pytest.fixture
def parse(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith("TOKENWELL_")]:
        monkeypatch.delenv(name)

    def run(*arguments, dotenv=b""):
        (tmp_path / ".env").write_bytes(dotenv)
        return parse_settings(Settings, list(arguments), argparse.ArgumentParser())

    return run


def test_a_flag_beats_a_variable_beats_the_file(parse, monkeypatch):
    monkeypatch.setenv("TOKENWELL_PORT", "2")
    monkeypatch.setenv("TOKENWELL_DTYPE", "BF16")
    saved = b"TOKENWELL_PORT=1\nTOKENWELL_DTYPE=int8\nTOKENWELL_MAX_MEMORY=1.5GiB\nOTHER=x y\n"
    settings = parse("--port", "3", "--no-trust-remote-code", dotenv=saved)
    assert (settings.port, settings.dtype, settings.max_memory) == (3, "bfloat16", 3 << 29)
    assert not settings.trust_remote_code
    assert settings.host == "127.0.0.1"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
@pytest.mark.parametrize(
    "text",
    [
        "TOKENWELL_API_KEY=a b\r\nTOKENWELL_PORT=7\r\n",
        "TOKENWELL_API_KEY=a b\rTOKENWELL_PORT=7",
        "export TOKENWELL_API_KEY = \"a b\"  # mine\n\n  tokenwell_port='7' \nTOKENWELL_HOST=",
    ],
)
def test_env_files_as_people_save_them(parse, text, encoding):
    settings = parse(dotenv=text.encode(encoding))
    assert (settings.api_key.get_secret_value(), settings.port) == ("a b", 7)


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (b'TOKENWELL_API_KEY="secret', "line 1: expected NAME=value"),
        (b"A=1\nTOKENWELL_APIKEY=secret", "line 2: there is no such setting"),
        ("TOKENWELL_API_KEY=“secret”".encode(), "curly quotes"),
        (b"TOKENWELL_API_KEY=secret\xe9", "not UTF-8"),
        (b"TOKENWELL_API_KEY=\0secret", "not UTF-8"),
        ("TOKENWELL_API_KEY=secreté".encode(), r"--api-key \(TOKENWELL_API_KEY\): .*ASCII"),
        (b"TOKENWELL_MAX_MEMORY=lots", "--max-memory .*20GB"),
    ],
)
def test_a_setting_is_never_lost_in_silence(parse, saved, message):
    with pytest.raises(SettingsError, match=message) as caught:
        parse(dotenv=saved)
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.slow
@pytest.mark.sweep(every=2)
def test_chat_templates_as_people_save_them(load, tiny_llama, tmp_path, encoding):
    path = tmp_path / "chat.jinja"
    path.write_bytes(
        "{% for m in messages %}\r\n{{ m.content }}\r\n{% endfor %}\r\n".encode(encoding)
    )
    input_processor = input_processor_of(load(tiny_llama, chat_template=path))
    token_ids = input_processor.encode(Conversation(messages=[{"role": "user", "content": "Hi"}]))
    assert input_processor.tokenizer.decode(token_ids) == "Hi\n"


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (b"{% for %}", "TemplateSyntaxError"),
        (b"", "does not write"),
        (b"\xe9", "UTF-8"),
        (None, "No such"),
    ],
)
def test_unusable_chat_templates(tmp_path, saved, message):
    if saved is not None:
        (tmp_path / "t").write_bytes(saved)
    with pytest.raises(LoadError, match=message):
        load_chat_template(tmp_path / "t")


@pytest.mark.slow
def test_help_needs_no_torch():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "server", "--help"],
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert "--model-path" in result.stdout
    assert "torch" not in result.stderr and "fastapi" not in result.stderr


def test_only_our_own_variables_count(parse, monkeypatch):
    for name in ("JSON", "PORT", "HOST"):
        monkeypatch.setenv(name, "{not ours")
    settings = parse_settings(CheckSettings, [], argparse.ArgumentParser())
    assert settings == CheckSettings(json=False, port=10000, host="127.0.0.1")


@pytest.mark.parametrize(
    ("text", "size"),
    [("12gb", 12 * 10**9), ("8Gi", 8 << 30), ("1.5 G", 15 * 10**8), ("12000000000", 12 * 10**9)],
)
def test_sizes(parse, text, size):
    assert parse("--max-memory", text).max_memory == size


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--max-memory=12", "12 needs a unit"),
        ("--max-memory=12000", "12000 needs a unit"),
        ("--kv-cache-size=0.5", "0.5 needs a unit"),
        ("--max-body-size=8", "8 needs a unit"),
        ("--max-memory=1,5GB", "such as 512MB"),
        ("--max-model-len=1", "--max-model-len"),
    ],
)
def test_a_number_that_cannot_be_meant(parse, flag, message):
    with pytest.raises(SettingsError, match=message):
        parse(flag)


def test_flags_as_people_type_them(parse):
    flags = "m --max_model_len=8k --dtype half --lora a=x_y --lora b=z --no_speculation"
    settings = parse(*flags.split())
    assert (settings.model_path, settings.max_model_len) == ("m", 8192)
    assert (settings.dtype, settings.lora) == ("float16", ["a=x_y", "b=z"])
    assert not settings.speculation


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--prot 80", "no flag --prot. Did you mean --port?"),
        ("--api-kye=secret", "Did you mean --api-key?"),
        ("--max-num-seqs 4", "Did you mean --max-batch-size?"),
        ("--enable-auto-tool-choice --tool-call-parser hermes", "tool-choice is not needed"),
        ("serve a --tool_call_parser=hermes", "--tool-call-parser is not needed"),
        ("chekc", "no command chekc. Did you mean check?"),
        ("some/model", "tokenwell serve some/model"),
        ("serve a --model-path b", "Give one model"),
        ("--lora path", "--lora (TOKENWELL_LORA): use NAME=PATH"),
        ("--lora a=path --served-model-name a", "an adapter has that name too"),
        ("quantize", "--output"),
    ],
)
def test_a_mistyped_argument_gets_a_suggestion(parse, monkeypatch, capsys, arguments, message):
    monkeypatch.setattr(os, "_exit", sys.exit)
    with pytest.raises(SystemExit, match="2"):
        main(arguments.split())
    stderr = capsys.readouterr().err
    assert message in stderr
    assert "secret" not in stderr


@pytest.mark.parametrize(("command", "cls"), [("serve", Settings), ("ray", RaySettings)])
def test_help_has_every_flag_in_a_group_with_its_default(capsys, command, cls):
    for flag in ("--version", "--help"):
        with pytest.raises(SystemExit, match="0"):
            main([command, flag])
    text = " ".join(capsys.readouterr().out.split())
    assert text.startswith(f"tokenwell {VERSION} ")
    assert [name for name in cls.model_fields if f"--{name.replace('_', '-')}" not in text] == []
    assert "Limits: --max-queue N" in text
    assert "Default: 8MB." in text
    assert not re.search(r"\b(int|str|bool|float|None|null|Path|SecretStr)\b", text)
