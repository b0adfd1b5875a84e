"""`.env` means what it does to python-dotenv, unless that would lose a setting in silence."""

import os
import subprocess

import pytest
from dotenv import dotenv_values

from server.env_file import export_dotenv, read_dotenv
from server.environment import SettingsError
from server.settings import ALL_SETTING_NAMES, Settings
from tests.live import command
from tests.support import ROOT


@pytest.fixture
def save(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda text: (tmp_path / ".env").write_text(text)


def read(**environment):
    return read_dotenv(environment, ALL_SETTING_NAMES, ALL_SETTING_NAMES)


@pytest.mark.parametrize(
    ("text", "key"),
    [
        ("TOKENWELL_API_KEY=${MY_KEY}", "outer"),
        ('TOKENWELL_API_KEY="sk-${MY_KEY}-${MY_KEY}"', "sk-outer-outer"),
        ("TOKENWELL_API_KEY='${MY_KEY}'", "outer"),
        ("OWN_KEY=inner\nALIAS=${OWN_KEY}\nTOKENWELL_API_KEY=${ALIAS}", "inner"),
        ("TOKENWELL_API_KEY=${NO_SUCH_KEY:-spare}", "spare"),
        ("TOKENWELL_API_KEY=pa$$word$MY_KEY", "pa$$word$MY_KEY"),
        (r'TOKENWELL_API_KEY="a\"b\\c\d"', r'a"b\c\d'),
    ],
)
def test_values_are_those_of_python_dotenv(save, monkeypatch, text, key):
    monkeypatch.setenv("MY_KEY", "outer")
    save(text)
    assert Settings().api_key.get_secret_value() == key
    assert dotenv_values(".env")["TOKENWELL_API_KEY"] == key


def test_the_environment_beats_an_earlier_line(save):
    save("MY_KEY=inner\nTOKENWELL_API_KEY=${MY_KEY}")
    assert read(MY_KEY="outer") == {"api_key": "outer"}


@pytest.mark.parametrize("environment", [{}, {"MY_KEY": ""}])
@pytest.mark.parametrize("value", ["${MY_KEY}", '"secret${MY_KEY}"', "${ALIAS}"])
def test_an_unset_variable_never_turns_the_key_off(save, value, environment):
    save(f"ALIAS=${{MY_KEY}}\n\nTOKENWELL_API_KEY={value}")
    with pytest.raises(SettingsError, match=r"line 3: TOKENWELL_API_KEY refers to \$") as caught:
        read(**environment)
    assert "secret" not in str(caught.value)


def test_an_unset_variable_does_not_matter_where_a_flag_wins(save):
    save("TOKENWELL_API_KEY=${NO_SUCH_KEY}")
    assert Settings(api_key="flag").api_key.get_secret_value() == "flag"


@pytest.mark.parametrize("quote", ["", "'", '"'])
@pytest.mark.parametrize(
    "path", [r"C:\temp\new", r"D:\a\b\f\r\v\t", r"\\nas\models\tiny", r"runs\best", r"E:\模型\t 1"]
)
def test_a_windows_path_keeps_its_backslashes(save, path, quote):
    save(f"TOKENWELL_MODEL_PATH={quote}{path}{quote}\nTOKENWELL_LORA={quote}a={path}{quote}  # c")
    assert read() == {"model_path": path, "lora": f"a={path}"}


@pytest.mark.parametrize(
    ("line", "value"),
    [
        (r'TOKENWELL_MODEL_PATH="C:\\temp\\new"  # not D:\old', r"C:\temp\new"),
        (r'TOKENWELL_MODEL_PATH="a \"b\" c"', 'a "b" c'),
        (r'TOKENWELL_LORA="a=x,\nb=y"', "a=x,\nb=y"),
        (r'TOKENWELL_CORS_ORIGINS="http://a\nhttp://b"', "http://a\nhttp://b"),
        (r'TOKENWELL_API_KEY="key\n"', "key"),
        ("TOKENWELL_API_KEY='a${b}c'", "a${b}c"),
        ("TOKENWELL_API_KEY=a${7!}c", "a${7!}c"),
        ("THEIRS=${NO_SUCH_KEY}\nHF_TOKEN=${NO_SUCH_KEY}\nnot a line\nTOKENWELL_PORT=7", "7"),
    ],
)
def test_escapes_and_dollars_that_are_meant(save, line, value):
    save(line)
    assert list(read().values()) == [value]


def test_hub_variables_are_exported_and_the_rest_is_named(save, caplog):
    save(
        "HF_TOKEN=${MY_TOKEN}\nHF_HOME=inner\nHF_HUB_CACHE=${NO_SUCH_DISK}/hub\n"
        "CUDA_VISIBLE_DEVICES=1\nTOKENWELL_API_KEY=$SECRET"
    )
    before = {"MY_TOKEN": "secret", "HF_HOME": "outer"}
    environment = dict(before)
    with caplog.at_level("INFO", "server"):
        export_dotenv(environment)
    assert environment == before | {"HF_TOKEN": "secret"}
    assert "HF_HUB_CACHE refers to ${NO_SUCH_DISK}" in caplog.text
    assert "not CUDA_VISIBLE_DEVICES" in caplog.text
    assert "TOKENWELL_API_KEY is taken as it is written" in caplog.text
    assert "secret" not in caplog.text.lower()


@pytest.mark.slow
def test_hub_variables_are_set_before_its_client_reads_them(save, tmp_path):
    save("HF_HUB_OFFLINE=1")
    environment = {k: v for k, v in os.environ.items() if not k.startswith("HF_")}
    environment |= {"PYTHONPATH": str(ROOT), "HF_HOME": str(tmp_path)}
    environment["HF_ENDPOINT"] = (tmp_path / "hub").as_uri()  # so that nothing is ever contacted
    done = subprocess.run(command("check", "a/b"), env=environment, capture_output=True, text=True)
    assert "offline mode is enabled" in done.stderr.lower()
