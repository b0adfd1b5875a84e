"""Refusing a mistyped name at once. Importing torch takes seconds, so nothing here may need it."""

from worker.inputs.template_file import templates_in
from worker.loading.checkpoint import Checkpoint
from worker.options import WorkerOptions


def check_names(options: WorkerOptions) -> None:
    """Raise the LoadError that loading would, if a model or template does not exist."""
    if options.chat_template:
        templates_in(options.chat_template)
    Checkpoint.require(options.model_path, options.revision)
    adapters = [item.partition("=")[2] for item in options.lora]
    for name in (options.tokenizer, options.draft_model, *adapters):
        if name:
            Checkpoint.require(name)
