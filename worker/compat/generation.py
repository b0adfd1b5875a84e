"""What a model had of generation when every PreTrainedModel could generate."""

from typing import Any

from transformers import GenerationConfig, GenerationMixin, PreTrainedModel

from worker.compat.imports import CustomCode
from worker.compat.shims import Shims


def adapt_generation(code: CustomCode, settings: dict[str, Any], shims: Shims) -> None:
    """`settings` is what the checkpoint says about generation."""
    for cls in code.subclasses(PreTrainedModel):
        attach = "generation_config" in code.source and shims.apply("generation config")
        if attach:  # to the class, since a constructor may read it
            cls.generation_config = _generation_config(settings)
        if attach or (not issubclass(cls, GenerationMixin) and shims.apply("GenerationMixin")):
            # transformers then neither warns nor puts a config of its own over this one.
            cls.can_generate = classmethod(lambda _: False)


def _generation_config(settings: dict[str, Any]) -> Any:
    config = GenerationConfig()
    # Not through the constructor, whose validation refuses files that were sound in their day.
    vars(config).update(GenerationConfig._get_default_generation_params() | settings)
    return config
