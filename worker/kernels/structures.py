"""These ctypes structures mirror csrc/tokenwell.h, which documents their fields.

Fill them by keyword. A test compares every size and offset with the header's.
"""

from ctypes import POINTER, Structure, c_char_p, c_float, c_int8, c_int32, c_int64, c_void_p

MAX_HEAD_DIM = 576
MAX_INPUT_MATRICES = 4
MAX_CONV_TAPS = 8
MAX_CONV_RUN = 512
MAX_EXPERT_GROUPS = 64
MAX_BOUND_ROWS = 4
MAX_TOP_K = 64
MAX_LORA_RANK = 1024
NO_GATE = -1
NO_DRAFT = -1
LOWERED = 1
RAISED = 2
MASKED = 4


class _StrictStructure(Structure):
    """A strict structure refuses unknown keywords.

    Plain ctypes takes a misspelled name for a new attribute, and leaves the field at zero.
    """

    def __init__(self, **values: object) -> None:
        field_names = {field[0] for field in self._fields_}
        unknown = values.keys() - field_names
        if unknown:
            raise TypeError(f"{type(self).__name__} has no field {min(unknown)}")
        super().__init__(**values)


class LoRA(_StrictStructure):
    _fields_ = (
        ("a", c_void_p),
        ("b", c_void_p),
        ("format", c_int32),
        ("rank", c_int32),
    )


class Matrix(_StrictStructure):
    _fields_ = (
        ("data", c_void_p),
        ("bias", c_void_p),
        ("format", c_int32),
        ("rows", c_int32),
        ("cols", c_int32),
        ("scale", c_float),
        ("codebook", c_int8 * 16),
        ("order", c_void_p),
        ("loras", c_void_p),
        ("span", c_int32),
    )


class Codes(_StrictStructure):
    _fields_ = (
        ("data", c_void_p),
        ("row_at", c_void_p),
        ("col_at", c_void_p),
        ("high_col_at", c_void_p),
        ("scales", c_void_p),
        ("mins", c_void_p),
        ("sub_scales", c_void_p),
        ("sub_mins", c_void_p),
        ("bits", c_int32),
        ("high_bits", c_int32),
        ("flip", c_int32),
        ("code_xor", c_int32),
    )


class TopKParams(_StrictStructure):
    _fields_ = (
        ("bias", c_void_p),
        ("changes", c_void_p),
        ("k", c_int32),
        ("saturation", c_float),
    )


class TraceEvent(_StrictStructure):
    _fields_ = (
        ("function", c_char_p),
        ("start_ns", c_int64),
        ("end_ns", c_int64),
        ("task", c_int32),
        ("thread", c_int32),
    )


class Trace(_StrictStructure):
    _fields_ = (
        ("events", POINTER(TraceEvent)),
        ("capacity", c_int32),
        ("num_events", c_int32),
    )


class Context(_StrictStructure):
    _fields_ = (
        ("isa", c_void_p),
        ("launch", c_void_p),
        ("trace", POINTER(Trace)),
        ("threads", c_int32),
    )


class Norm(_StrictStructure):
    _fields_ = (
        ("weight", c_void_p),
        ("bias", c_void_p),
        ("size", c_int32),
        ("group_size", c_int32),
        ("subtract_mean", c_int32),
        ("epsilon", c_float),
    )


class KVCache(_StrictStructure):
    _fields_ = (
        ("data", c_void_p),
        ("head_stride", c_int64),
        ("page_stride", c_int64),
        ("group", c_int32),
    )


class OutputGate(_StrictStructure):
    _fields_ = (
        ("offset", c_int32),
        ("stride", c_int32),
        ("size", c_int32),
        ("softplus", c_int32),
    )


class Attention(_StrictStructure):
    _fields_ = (
        ("qkv", Matrix * MAX_INPUT_MATRICES),
        ("out", Matrix),
        ("q_norm", Norm),
        ("k_norm", Norm),
        ("v_norm", Norm),
        ("alibi_slopes", c_void_p),
        ("sinks", c_void_p),
        ("cache", KVCache),
        ("gate", OutputGate),
        ("shares_kv", c_int32),
        ("num_heads", c_int32),
        ("num_kv_heads", c_int32),
        ("head_dim", c_int32),
        ("q_stride", c_int32),
        ("q_gap", c_int32),
        ("k_offset", c_int32),
        ("v_offset", c_int32),
        ("kv_stride", c_int32),
        ("rotary_dim", c_int32),
        ("rotary_interleaved", c_int32),
        ("angles_offset", c_int32),
        ("has_query_scale", c_int32),
        ("query_scale_offset", c_int32),
        ("sliding_window", c_int32),
        ("scale", c_float),
        ("softcap", c_float),
        ("clip_qkv", c_float),
    )


class Latent(_StrictStructure):
    _fields_ = (
        ("q_up", Matrix),
        ("key_up", c_void_p),
        ("value_up", c_void_p),
        ("rank", c_int32),
    )


class ConvRun(_StrictStructure):
    _fields_ = (
        ("first_column", c_int32),
        ("first_channel", c_int32),
        ("num_channels", c_int32),
    )


class Conv(_StrictStructure):
    _fields_ = (
        ("weight", c_void_p),
        ("bias", c_void_p),
        ("runs", c_void_p),
        ("num_runs", c_int32),
        ("num_channels", c_int32),
        ("kernel_size", c_int32),
        ("silu", c_int32),
    )


class Recurrent(_StrictStructure):
    _fields_ = (
        ("inputs", Matrix * MAX_INPUT_MATRICES),
        ("out", Matrix),
        ("conv", Conv),
        ("norm", Norm),
        ("gate_columns", c_void_p),
        ("a_columns", c_void_p),
        ("b_columns", c_void_p),
        ("a", c_void_p),
        ("dt_bias", c_void_p),
        ("skip", c_void_p),
        ("states", c_void_p),
        ("slot_stride", c_int64),
        ("draft_log_offset", c_int32),
        ("num_heads", c_int32),
        ("num_key_heads", c_int32),
        ("key_dim", c_int32),
        ("q_offset", c_int32),
        ("k_offset", c_int32),
        ("v_offset", c_int32),
        ("gate_before_norm", c_int32),
    )


class MLP(_StrictStructure):
    _fields_ = (
        ("up", Matrix * 2),
        ("down", Matrix),
        ("activation", c_int32),
        ("gate_half", c_int32),
        ("interleaved", c_int32),
        ("swiglu_alpha", c_float),
        ("swiglu_limit", c_float),
    )


class MoE(_StrictStructure):
    _fields_ = (
        ("router", Matrix),
        ("shared_gate", Matrix),
        ("experts", c_void_p),
        ("bias", c_void_p),
        ("expert_scales", c_void_p),
        ("shared_post_norm", Norm),
        ("router_norm", Norm),
        ("experts_pre_norm", Norm),
        ("experts_post_norm", Norm),
        ("num_groups", c_int32),
        ("top_groups", c_int32),
        ("scored_experts", c_int32),
        ("top_k", c_int32),
        ("sigmoid", c_int32),
        ("renormalize", c_int32),
        ("scale", c_float),
    )


class Residual(_StrictStructure):
    _fields_ = (
        ("pre_norm", Norm),
        ("post_norm", Norm),
        ("scale", c_float),
    )


class PerLayerInput(_StrictStructure):
    _fields_ = (
        ("gate", Matrix),
        ("out", Matrix),
        ("post_norm", Norm),
        ("activation", c_int32),
    )


class Layer(_StrictStructure):
    _fields_ = (
        ("attention", Attention),
        ("latent", Latent),
        ("recurrent", Recurrent),
        ("mlp", MLP),
        ("moe", MoE),
        ("mixer_residual", Residual),
        ("feed_forward_residual", Residual),
        ("per_layer_input", PerLayerInput),
        ("output_scale", c_void_p),
        ("parallel", c_int32),
    )


class Model(_StrictStructure):
    _fields_ = (
        ("layers", POINTER(Layer)),
        ("embedding_norm", Norm),
        ("final_norm", Norm),
        ("per_layer_projection", Matrix),
        ("per_layer_norm", Norm),
        ("per_layer_projection_scale", c_float),
        ("per_layer_scale", c_float),
        ("draft_log_width", c_int32),
        ("cache_format", c_int32),
        ("num_layers", c_int32),
        ("hidden_size", c_int32),
        ("angles_per_row", c_int32),
    )


class Batch(_StrictStructure):
    _fields_ = (
        ("hidden", c_void_p),
        ("angles", c_void_p),
        ("per_layer_inputs", c_void_p),
        ("draft_log", c_void_p),
        ("chunks", c_void_p),
        ("page_tables", c_void_p),
        ("last_visible_keys", c_void_p),
        ("page_table_stride", c_int32),
        ("num_rows", c_int32),
        ("num_chunks", c_int32),
        ("first_layer", c_int32),
        ("end_layer", c_int32),
        ("caches_end_layer", c_int32),
    )
