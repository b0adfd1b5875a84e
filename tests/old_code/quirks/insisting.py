"""Insists on kernels that it uses only if its config says so, as the published one does."""

from transformers.utils import is_flash_attn_2_available

from .configuration_old import OldConfig
from .modeling_llamalike import LlamalikeForCausalLM

try:
    from well_flash_kernels import flash_forward

    HAS_KERNELS = True
except ImportError:
    flash_forward, HAS_KERNELS = None, False


class Config(OldConfig):
    def __init__(self, use_flash_attn=True, attn_config=None, no_flash_norm=True, **kwargs):
        self.use_flash_attn, self.no_flash_norm = use_flash_attn, no_flash_norm
        self.attn_config = attn_config or {"attn_impl": "triton"}
        super().__init__(**kwargs)


class Model(LlamalikeForCausalLM):
    def __init__(self, config):
        assert flash_forward is not None, "pip install well-flash-kernels"
        if not HAS_KERNELS:
            raise ImportError("no kernels")
        if not is_flash_attn_2_available():
            raise RuntimeError("no flash-attn")
        assert config.no_flash_norm, "an unrelated check"
        super().__init__(config)

    def forward(self, input_ids, attention_mask=None, position_ids=None, past_key_values=None, **_):
        if self.config.use_flash_attn or self.config.attn_config["attn_impl"] != "torch":
            return flash_forward(self, input_ids)
        return super().forward(input_ids, attention_mask, position_ids, past_key_values)
