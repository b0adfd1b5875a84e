"""Its config is a list of fields, with no constructor to call its __post_init__."""

from transformers import PretrainedConfig


class Config(PretrainedConfig):
    rope_theta: float = 100.0

    def __post_init__(self):
        self.rope_theta *= 100
