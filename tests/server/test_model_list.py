"""Each of several models gets its own settings, and all of them share one memory budget."""

import pytest

from server.environment import SettingsError
from server.model_list import settings_of_each_model
from server.settings import Settings
from worker import LoadError
from worker.sharing import SharedResources

TWO_MODELS = '[[model]]\npath = "a"\nname = "café"\n\n[[model]]\npath = "b"\ndtype = "int8"\n'


def from_file(tmp_path, data, **flags):
    file = tmp_path / "models.toml"
    file.write_bytes(data if isinstance(data, bytes) else data.encode())
    return settings_of_each_model(Settings(models_config=file, **flags))


def test_flags_that_describe_one_model_apply_only_to_the_first():
    flags = {"dtype": "int8", "max_model_len": 9000, "served_model_name": "chat"}
    first, second = settings_of_each_model(Settings(model_path="a", more_models="b", **flags))
    assert (first.model_name, first.dtype, first.max_model_len) == ("chat", "int8", 9000)
    assert (second.model_name, second.dtype, second.max_model_len) == ("b", "int8", None)


@pytest.mark.parametrize("data", [TWO_MODELS, "\ufeff" + TWO_MODELS.replace("\n", "\r\n")])
def test_the_file_overrides_the_flags(tmp_path, data):
    models = from_file(tmp_path, data, dtype="int4")
    assert [(each.model_name, each.dtype) for each in models] == [("café", "int4"), ("b", "int8")]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("", r"\[\[model\]\]"),
        ("models:\n  - a", "not valid TOML"),
        (TWO_MODELS.encode("utf-16"), "UTF-8"),
        (TWO_MODELS + "port = 1", "whole server"),
        (TWO_MODELS + "dtpye = 1", "no such flag"),
        (TWO_MODELS + "max-model-len = -1", "of the model b"),
        (TWO_MODELS + 'name = "café"', "Two models have the name"),
        ('[[model]]\nname = "a"', "no path"),
    ],
)
def test_a_bad_file_is_told_its_cause(tmp_path, data, cause):
    with pytest.raises(SettingsError, match=cause):
        from_file(tmp_path, data)


def test_a_later_model_gets_only_the_memory_that_earlier_ones_leave(small_llama, load):
    options = {"max_memory": "100MB", "kv_cache_size": "60MB", "shared": SharedResources(2)}
    load(small_llama, **options)
    with pytest.raises(LoadError, match="--kv-cache-size"):
        load(small_llama, **options)
