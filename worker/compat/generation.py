"""This module restores what a model had when every `PreTrainedModel` could generate."""

from collections.abc import Mapping

from transformers import GenerationConfig, GenerationMixin, PreTrainedModel

from worker.compat.imports import CustomCode
from worker.compat.shims import Shims


def adapt_generation(code: CustomCode, settings: Mapping[str, object], shims: Shims) -> None:
    """Give the custom model classes a `generation_config` with the checkpoint's `settings`.

    It is attached only if the code reads it. Classes without `GenerationMixin` are also kept from
    causing a warning.
    """
    for model_class in code.subclasses(PreTrainedModel):
        if "generation_config" in code.source and shims.apply("generation config"):
            # It is set on the class, because a constructor may read it.
            model_class.generation_config = _build_generation_config(settings)
            _opt_out_of_generate(model_class)
        elif not issubclass(model_class, GenerationMixin) and shims.apply("GenerationMixin"):
            _opt_out_of_generate(model_class)


def _opt_out_of_generate(model_class: type[PreTrainedModel]) -> None:
    """Keep transformers from warning about a class, and from replacing its generation config."""
    model_class.can_generate = classmethod(lambda _: False)


def _build_generation_config(settings: Mapping[str, object]) -> GenerationConfig:
    config = GenerationConfig()
    # The constructor is bypassed, because it rejects files that were valid when they were written.
    vars(config).update(GenerationConfig._get_default_generation_params())
    vars(config).update(settings)
    return config
