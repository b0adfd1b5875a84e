"""What quantizers write is read, and a setting that may change the arithmetic is refused."""

import json

import pytest
from transformers import AwqConfig, BitsAndBytesConfig, GPTQConfig

from worker import LoadError
from worker.loading.checkpoint import Checkpoint
from worker.quantization.scheme import find_scheme

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": False, "sym": True}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"}
GPTQMODEL = GPTQ | {
    "method": "gptq",
    "format": "gptq",
    "checkpoint_format": "gptq",
    "lm_head": False,
    "pack_dtype": "int32",
    "dynamic": {"-:.*attn.*": {}, "+:.*down_proj": {"bits": 8, "group_size": 32}},
    "meta": {"quantizer": ["gptqmodel:5.0.0"], "damp_percent": 0.05, "gptaq": None},
}
AUTOGPTQ = GPTQ | {
    "damp_percent": 0.1,
    "static_groups": False,
    "true_sequential": True,
    "is_marlin_format": False,
    "model_name_or_path": None,
    "model_file_base_name": "model",
}
TRANSFORMERS_4 = GPTQ | {  # Qwen2.5's GPTQ checkpoints have these keys.
    "batch_size": 1,
    "cache_block_outputs": True,
    "dataset": None,
    "exllama_config": {"version": 1},
    "max_input_length": None,
    "use_cuda_fp16": False,
    "use_exllama": True,
}
AUTOROUND = GPTQ | {  # Intel's checkpoints in GPTQ's format have these keys.
    "act_bits": 16,
    "act_data_type": "int",
    "act_dynamic": True,
    "act_group_size": 128,
    "act_sym": True,
    "amp": True,
    "autoround_version": "0.5.1",
    "data_type": "int",
    "enable_minmax_tuning": True,
    "enable_norm_bias_tuning": False,
    "enable_quanted_input": True,
    "gradient_accumulate_steps": 1,
    "iters": 1000,
    "low_gpu_mem_usage": True,
    "lr": 0.001,
    "minmax_lr": 0.001,
    "nsamples": 512,
    "scale_dtype": "torch.float16",
    "seqlen": 2048,
    "super_bits": None,
}
FUSED_AWQ = AWQ | {"backend": "autoawq", "do_fuse": False, "modules_to_not_convert": ["gate"]}


def scheme_of(folder, config, **files):
    """Write a quantization config, and any other JSON files, and return the scheme found."""
    files["config"] = {"model_type": "llama", "quantization_config": config}
    for name, values in files.items():
        (folder / f"{name}.json").write_text(json.dumps(values))
    return find_scheme(Checkpoint.find(str(folder)))


@pytest.mark.parametrize(
    ("config", "method"),
    [
        (GPTQMODEL, "GPTQ"),
        (GPTQMODEL | {"rotation": None}, "GPTQ"),
        (AUTOGPTQ, "GPTQ"),
        (TRANSFORMERS_4, "GPTQ"),
        (AUTOROUND, "GPTQ"),
        (FUSED_AWQ, "AWQ"),
        (GPTQConfig(4, dataset="c4", model_seqlen=512, pad_token_id=0).to_dict(), "GPTQ"),
        (AwqConfig().to_dict(), "AWQ"),
        (BitsAndBytesConfig(load_in_4bit=True).to_dict(), "bitsandbytes"),
    ],
)
def test_what_the_quantizers_write_is_read(tmp_path, config, method):
    scheme = scheme_of(tmp_path, config)
    assert (scheme.method, scheme.bits) == (method, 4)


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (GPTQMODEL | {"rotation": "hadamard"}, 'rotation = "hadamard"'),
        (GPTQMODEL | {"adapter": {"name": "lora", "rank": 64}}, "adapter = "),
        (GPTQMODEL | {"dynamic": {"+:.*": {"rotation": "random"}}}, "dynamic.rotation = "),
        (GPTQMODEL | {"dynamic": {"+:.*": {"format": "gptq_v2"}}}, "dynamic.format = "),
        (AUTOROUND | {"act_bits": 8}, "act_bits = 8"),
        (AUTOROUND | {"data_type": "mx_fp"}, "data_type = "),
        (GPTQ | {"version": "GPTQ"}, "version = "),  # QLLM's zero points differ by one.
        (AWQ | {"never_seen": False}, "never_seen = false"),
        ({"load_in_8bit": True, "never_seen": 2}, "never_seen = 2"),
    ],
)
def test_any_other_setting_is_refused_by_name(tmp_path, config, named):
    with pytest.raises(LoadError, match=f"with {named}.*--dtype int4"):
        scheme_of(tmp_path, config)


def test_the_quantizers_own_file_counts_too(tmp_path):
    with pytest.raises(LoadError, match="rotation"):
        scheme_of(
            tmp_path, GPTQ | {"rotation": None}, quantize_config=GPTQ | {"rotation": "random"}
        )
    second_format = GPTQ | {"checkpoint_format": "gptq_v2"}
    assert not scheme_of(tmp_path, GPTQ, quantize_config=second_format).zeros_less_one
