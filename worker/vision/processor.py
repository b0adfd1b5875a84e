"""This module builds transformers' processor for images alone.

Its parts for video and sound need torchvision and more, so they are left out. Images are resized by
Pillow, with or without torchvision, so that a prompt does not depend on what is installed.
"""

import copy
import importlib.util
import inspect
import sys
from typing import Any

from transformers.models.auto.configuration_auto import model_type_to_module_name
from transformers.models.auto.image_processing_auto import AutoImageProcessor
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES

from worker.errors import LoadError
from worker.loading.checkpoint import Checkpoint
from worker.tokenizer import HFTokenizer

PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")


def load_processor(checkpoint: Checkpoint, model_type: str, tokenizer: HFTokenizer) -> Any:
    folder = checkpoint.utf8_folder
    processor_class = _processor_class(model_type)

    class ImagesOnly(processor_class):  # type: ignore[misc, valid-type]
        def check_argument_for_proper_class(self, *_: object) -> None:
            """Accept None for the parts that are left out."""

    settings, _ = processor_class.get_processor_dict(folder)
    accepted = inspect.signature(processor_class.__init__).parameters
    arguments = {name: value for name, value in settings.items() if name in accepted}
    arguments |= dict.fromkeys(processor_class.get_attributes())
    arguments["tokenizer"] = copy.deepcopy(tokenizer)  # A processor changes its tokenizer.
    arguments["image_processor"] = AutoImageProcessor.from_pretrained(
        folder, backend="pil", trust_remote_code=False
    )
    return ImagesOnly(**arguments)


def _processor_class(model_type: str) -> Any:
    name = PROCESSOR_MAPPING_NAMES.get(model_type)
    if name is None:
        raise LoadError(f"transformers has no processor for {model_type}")
    # A family may use the processor of another, as Mistral Small does Pixtral's.
    owners = [kind for kind, each in PROCESSOR_MAPPING_NAMES.items() if each == name]
    for family in map(model_type_to_module_name, [model_type, *owners]):
        module_name = f"transformers.models.{family}.processing_{family}"
        if importlib.util.find_spec(module_name):
            return getattr(_import_with_pillow(module_name), name)
    raise LoadError(f"transformers' {name} was not found")


def _import_with_pillow(module_name: str) -> Any:
    """Import a processor's module. Pixtral's takes a helper from its torchvision module."""
    try:
        return importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if error.name != "torchvision":
            raise
    alias = module_name.replace(".processing_", ".image_processing_")
    pillow_name = module_name.replace(".processing_", ".image_processing_pil_")
    sys.modules[alias] = importlib.import_module(pillow_name)
    try:
        return importlib.import_module(module_name)
    finally:
        del sys.modules[alias]
