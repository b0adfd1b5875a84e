"""Multimodal checkpoints serve their text model, and code that lacks a package has a stand-in."""

import json
import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file

from bench.published_shapes import load_with_transformers
from tests.support import ids_of, reference_ids, start
from worker import LoadError

pytestmark = pytest.mark.slow

PROMPT = [5, 9, 200, 31] * 4
MISTRAL = "mistralai/Mistral-Small-3.2-24B-Instruct-2506"
NEMOTRON = "nvidia/Nemotron-H-8B-Base-8K"
TOWER_NAMES = ("vision", "visual", "audio", "multi_modal_projector")


@pytest.mark.parametrize("name", [MISTRAL, "google/gemma-4-E2B-it", "Qwen/Qwen3-VL-2B-Instruct"])
def test_towers_take_no_memory(load, published, caplog, name):
    tower_bytes = text_bytes = 0
    for key, tensor in load_file(published(name) / "model.safetensors").items():
        if any(word in key for word in TOWER_NAMES):
            tower_bytes += tensor.nbytes
        else:
            text_bytes += tensor.nbytes
    assert tower_bytes > 0.03 * text_bytes

    worker = load(published(name), runner="generic", kernels="torch")
    held = sum(parameter.nbytes for parameter in worker.engine.runner.forward.model.parameters())
    assert held == pytest.approx(text_bytes, rel=0.001)
    buffer_bytes = sum(buffer.nbytes for buffer in worker.engine.runner.forward.model.buffers())
    assert worker.info.weight_bytes == held + buffer_bytes
    assert "UNEXPECTED" not in caplog.text


def test_a_per_layer_embedding_is_int8_beside_quantized_matrices(load, published):
    worker = load(published("google/gemma-4-E2B-it"), "int4", runner="generic")
    table = worker.engine.runner.forward.model.get_decoder().embed_tokens_per_layer.weight
    assert table.matrix.nbytes == pytest.approx(table.numel(), rel=0.05)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_may_also_change_the_towers(load, published, tmp_path):
    torch.manual_seed(0)
    config = LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    tuned = get_peft_model(load_with_transformers(published(MISTRAL)), config)
    tuned.save_pretrained(tmp_path)
    assert any("vision" in key for key in load_file(tmp_path / "adapter_model.safetensors"))

    worker = load(published(MISTRAL), runner="fused", lora=[f"tuned={tmp_path}"])
    ids = ids_of(start(worker, PROMPT, 12, model="tuned"))
    assert ids == reference_ids(tuned.base_model.model, PROMPT, 12)
    assert ids != ids_of(start(worker, PROMPT, 12))


# Custom code may miss its package as it is imported, as the model is built, or in the forward.
CODE_THAT_NEEDS_A_PACKAGE = {
    "import": """
try:
    from absent_kernels.ops import scan
except ImportError:
    raise ImportError("absent-kernels is required")
""",
    "constructor": """
import absent_kernels, transformers
class {name}(transformers.NemotronHForCausalLM):
    def __init__(self, config):
        absent_kernels.prepare()
""",
    "forward": """
import transformers
class {name}(transformers.NemotronHForCausalLM):
    def forward(self, input_ids, **options):
        import absent_kernels
""",
}


def with_own_code(source_folder, folder, stage, class_name):
    shutil.copytree(source_folder, folder)
    (folder / "own.py").write_text(CODE_THAT_NEEDS_A_PACKAGE[stage].format(name=class_name))
    config = json.loads((folder / "config.json").read_text())
    config["auto_map"] = {"AutoModelForCausalLM": f"own.{class_name}"}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("stage", CODE_THAT_NEEDS_A_PACKAGE)
def test_transformers_class_replaces_code_that_lacks_a_package(
    load, published, tmp_path, caplog, stage
):
    worker = load(with_own_code(published(NEMOTRON), tmp_path / "m", stage, "NemotronHForCausalLM"))
    assert "Using transformers' own NemotronHForCausalLM" in caplog.text
    assert "absent" in caplog.text
    assert "Mamba-2" in worker.info.runner_reason


def test_a_class_of_another_name_is_never_replaced(load, published, tmp_path):
    with pytest.raises(LoadError, match="pip install absent-kernels"):
        load(with_own_code(published(NEMOTRON), tmp_path / "m", "constructor", "ChangedNemotron"))
