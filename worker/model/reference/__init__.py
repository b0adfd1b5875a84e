"""This is the reference implementation of a decoder spec, in plain torch operations.

The C and Triton kernels must compute the same. The torch backend runs this code, so nothing here
may wait for the device or branch on data, except `loop_over_experts`.
"""

from worker.model.reference.activation import activate, split_gate
from worker.model.reference.attention import (
    attention_mask,
    expand_latents,
    gate_values,
    kv_up_by_head,
    latent_inputs,
    layer_angles,
    mask_of_keys,
    rope_and_store_kv,
    rotate,
    rotated_heads,
    scale_queries,
    scaled_dot_product,
    split_heads,
    split_queries,
)
from worker.model.reference.basics import ACTIVATIONS, add_norm, norm, project, project_all
from worker.model.reference.decoder import (
    ImageTensors,
    decoder_devices,
    hidden_states,
    layer_device,
    logits,
    mixer_device,
)
from worker.model.reference.feed_forward import feed_forward, loop_over_experts, moe
from worker.model.reference.operations import (
    TORCH_OPERATIONS,
    Activate,
    AddNorm,
    Move,
    Operations,
    ProjectAll,
    RopeAndStoreKV,
)
from worker.model.reference.recurrent import (
    L2_NORM_EPSILON,
    apply_gate,
    conv_inputs,
    decay_and_strength,
    recur,
)

__all__ = [
    "ACTIVATIONS",
    "L2_NORM_EPSILON",
    "TORCH_OPERATIONS",
    "Activate",
    "AddNorm",
    "ImageTensors",
    "Move",
    "Operations",
    "ProjectAll",
    "RopeAndStoreKV",
    "activate",
    "add_norm",
    "apply_gate",
    "attention_mask",
    "conv_inputs",
    "decay_and_strength",
    "decoder_devices",
    "expand_latents",
    "feed_forward",
    "gate_values",
    "hidden_states",
    "kv_up_by_head",
    "latent_inputs",
    "layer_angles",
    "layer_device",
    "logits",
    "loop_over_experts",
    "mask_of_keys",
    "mixer_device",
    "moe",
    "norm",
    "project",
    "project_all",
    "recur",
    "rope_and_store_kv",
    "rotate",
    "rotated_heads",
    "scale_queries",
    "scaled_dot_product",
    "split_gate",
    "split_heads",
    "split_queries",
]
