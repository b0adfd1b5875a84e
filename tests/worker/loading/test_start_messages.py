"""A start shows each stage, and a refusal comes early and names its cause."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT
from worker import LoadError
from worker.api.preflight import check_paths_exist
from worker.options import WorkerOptions
from worker.sharing import SharedResources
from worker.startup import start_engine


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"hidden_size": "64"}, "'hidden_size' expected int, got str"),
        ({"num_attention_heads": 5}, r"\(64\) is not a multiple of the number of attention heads"),
        ({"hidden_act": "SILU"}, 'hidden_act is "SILU", which .* does not know.*lower case'),
        ({"dtype": "bf16"}, 'dtype is "bf16"'),
        ({"rope_parameters": {"rope_type": "yran"}}, 'rope_parameters.rope_type is "yran"'),
        ({"rope_parameters": {"rope_theta": "1e4"}}, 'rope_theta is the string "1e4"'),
        ({"auto_map": "modeling.Model"}, "auto_map must be an object"),
    ],
)
def test_a_wrong_value_in_the_config_is_named(small_llama, tmp_path, values, message):
    shutil.copytree(small_llama, tmp_path, dirs_exist_ok=True)
    config = json.loads((small_llama / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | values))
    with pytest.raises(LoadError, match=f"^config.json of .* cannot be used: .*{message}"):
        start_engine(WorkerOptions(model_path=tmp_path, device="cpu"), SharedResources())


@pytest.mark.parametrize(
    ("runner", "runner_stages"),
    [
        ("fused", ["Finding the model's structure", "Setting up the fused runner"]),
        ("generic", ["Checking what the model's own forward can"]),
    ],
)
def test_each_stage_is_logged_in_order(load, small_llama, caplog, runner, runner_stages):
    with caplog.at_level("INFO", "worker"):
        load(small_llama, "int8", runner=runner)
    stages = ["Loading the tokenizer", "Loading the weights", "Packing", "Running the model's own"]
    stages += [*runner_stages, "Learning", "Warming up"]
    logged = []
    for line in caplog.messages:
        logged.extend(filter(line.startswith, stages))
    assert logged == stages


@pytest.mark.slow
def test_a_mistyped_name_is_refused_before_torch_is_imported():
    arguments = [sys.executable, "-X", "importtime", "-m", "server", "serve", "no/such-model"]
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "TOKENWELL_PORT": "0"}
    process = subprocess.run(arguments, cwd=ROOT, env=offline, capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "There is no folder no/such-model" in process.stderr
    assert imported & {"huggingface_hub", "torch", "transformers"} == {"huggingface_hub"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tokenizer": "./no/such"}, "no folder ./no/such"),
        ({"draft_model": "./no/such"}, "no folder ./no/such"),
        ({"lora": {"a": "./no/such"}}, "no folder ./no/such"),
        ({"model_path": "llama3.2:3b"}, "looks like an Ollama name"),
    ],
)
def test_every_name_is_checked_early(small_llama, options, message):
    with pytest.raises(LoadError, match=message):
        check_paths_exist(WorkerOptions(**{"model_path": small_llama} | options))
