"""Its config works out a setting in a method whose name transformers has since taken."""

from .configuration_old import OldConfig


class Config(OldConfig):
    def __init__(self, hidden_size=0, intermediate_size=None, **kwargs):
        self.hidden_size = self.intermediate_size = hidden_size
        self.__post_init__()
        super().__init__(**kwargs)

    def __post_init__(self):
        self.intermediate_size *= 2  # right only if it runs exactly once
