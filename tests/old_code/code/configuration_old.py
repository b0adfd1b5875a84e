from transformers import PretrainedConfig


class OldConfig(PretrainedConfig):
    def __init__(self, rope_scaling=None, rope_theta=10000.0, **kwargs):
        self.rope_scaling = rope_scaling
        self.rope_theta = rope_theta
        super().__init__(**kwargs)
