"""This module lists the keys of a `quantization_config` that are known to be safe.

A quantizer may store ordinary-looking codes that are right only with some extra arithmetic at
inference time. GPTQModel's `rotation`, for example, needs a Hadamard transform of the activations.
Only the config shows this, so a key that is not listed here is a reason to refuse the checkpoint.
"""

from collections.abc import Iterator, Mapping
from typing import Any

# These describe the stored tensors. Tokenwell reads them, or learns the same from the tensors.
_STORAGE = (
    "quant_method method checkpoint_format format is_marlin_format pack_dtype scale_dtype "
    "bits w_bit group_size q_group_size sym zero_point desc_act static_groups "
    "load_in_4bit load_in_8bit _load_in_4bit _load_in_8bit "
    "bnb_4bit_quant_type bnb_4bit_use_double_quant bnb_4bit_quant_storage "
    "weight_block_size scale_fmt weight_per_tensor quant_algo quantized_layers quantization_status"
)
# These say which modules were quantized, which the tensors' names show too.
_MODULES = (
    "lm_head modules_to_not_convert modules_in_block_to_quantize block_name_to_quantize "
    "module_name_preceding_first_block quant_block_list to_quant_block_names ignored_layers "
    "llm_int8_skip_modules dynamic_bits allow_mix_bits modules_to_convert ignore exclude_modules "
    "targets"
)
# These say how the codes were chosen: by GPTQ in the first lines, and by AutoRound after them.
_CALIBRATION = (
    "dataset tokenizer batch_size model_seqlen pad_token_id cache_block_outputs true_sequential "
    "damp_percent damp_auto_increment mse hessian fallback gptaq foem pack_impl "
    "act_group_aware group_aware_reordering hyb_act "
    "iters lr minmax_lr nsamples n_samples seqlen train_bs gradient_accumulate_steps amp "
    "low_gpu_mem_usage enable_minmax_tuning enable_norm_bias_tuning enable_quanted_input "
    "use_quant_input supported_types"
)
# These choose among another library's kernels, all of which compute the same model.
_KERNELS = (
    "backend use_cuda_fp16 use_exllama disable_exllama disable_exllamav2 exllama_config "
    "max_input_length do_fuse fuse_max_seq_len modules_to_fuse bnb_4bit_compute_dtype "
    "llm_int8_threshold llm_int8_enable_fp32_cpu_offload llm_int8_has_fp16_weight dequantize"
)
# These say where the checkpoint came from. GPTQModel reserves `meta` for what inference ignores.
_PROVENANCE = (
    "meta provider autoround_version model_name_or_path base_model_name_or_path name_or_path "
    "model_file_base_name quant_library producer global_compression_ratio"
)
# These have no effect unless `act_bits` asks for quantized activations.
_ACTIVATIONS = "act_data_type act_dynamic act_group_size act_sym"
# These let an engine round activations or the KV cache to save time. The model that they
# approximate is the one without that rounding, so nothing is lost by ignoring them.
_OPTIONAL_ROUNDING = (
    "activation_scheme activation_scale_ub act_per_tensor input_activations output_activations "
    "kv_cache_scheme kv_cache_quant_algo"
)
# These describe the weights of one group of modules in compressed-tensors.
_WEIGHT_ARGUMENTS = (
    "num_bits type symmetric group_size strategy block_structure dynamic actorder scale_dtype "
    "zp_dtype observer observer_kwargs"
)

_HARMLESS_KEYS = frozenset(
    f"{_STORAGE} {_MODULES} {_CALIBRATION} {_KERNELS} {_PROVENANCE} {_ACTIVATIONS} "
    f"{_OPTIONAL_ROUNDING}".split()
)
_METHODS_WITH_VERSION = ("awq", "compressed-tensors")
# These are harmless only with one of the listed values.
_HARMLESS_VALUES: dict[str, tuple[object, ...]] = {
    "act_bits": (16, 32),
    "data_type": ("int",),
    "fmt": ("e4m3", "float8_e4m3fn"),
    "expert_dtype": ("fp8",),
    "has_zero_point": (False,),
    "pre_quant_scale": (False,),
}
# One layout serves the whole checkpoint, so a rule for some modules must not change these.
_LAYOUT_KEYS = ("quant_method", "method", "checkpoint_format", "format")


def without_unset(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the entries that have a value. Writers save an unused option as null or as empty."""
    return {key: value for key, value in config.items() if value not in (None, "", [], {})}


def unsupported_settings(config: Mapping[str, Any]) -> Iterator[tuple[str, object]]:
    """Yield each key, with its value, that may ask for arithmetic that Tokenwell does not do."""
    for key, value in without_unset(config).items():
        if key == "dynamic" and isinstance(value, dict):
            yield from _unsupported_overrides(value, config)
        elif key == "config_groups":
            yield from _unsupported_in_groups(value)
        elif key == "sparsity_config" and value.get("format") == "dense":
            continue  # The pruned weights are stored as plain zeros.
        elif key == "version" and str(config.get("quant_method")).lower() in _METHODS_WITH_VERSION:
            continue  # For AWQ this names the layout, which has been checked already.
        elif key not in _HARMLESS_KEYS and value not in _HARMLESS_VALUES.get(key, ()):
            yield key, value


def _unsupported_in_groups(groups: Mapping[str, Any]) -> Iterator[tuple[str, object]]:
    """Check compressed-tensors' `config_groups`, which gives modules their own settings."""
    for group in groups.values():
        settings = dict(group)
        for key, value in without_unset(settings.pop("weights", None) or {}).items():
            if key not in _WEIGHT_ARGUMENTS.split():
                yield f"weights.{key}", value
        yield from unsupported_settings(settings)


def _unsupported_overrides(
    rules: Mapping[str, Any], config: Mapping[str, Any]
) -> Iterator[tuple[str, object]]:
    """Check GPTQModel's `dynamic`, which maps patterns of module names to their own settings."""
    declared_layout = [config[key] for key in _LAYOUT_KEYS if key in config]
    for pattern, overrides in rules.items():
        if pattern.startswith("-:") or not isinstance(overrides, dict):
            continue  # These modules were left unquantized.
        for key, value in unsupported_settings(overrides):
            yield f"dynamic.{key}", value
        for key in _LAYOUT_KEYS:
            if key in overrides and overrides[key] not in declared_layout:
                yield f"dynamic.{key}", overrides[key]
