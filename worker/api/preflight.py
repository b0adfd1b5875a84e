"""This check rejects a mistyped name at once. It must not import torch, which takes seconds."""

from worker.inputs.template_file import read_template_file
from worker.loading.checkpoint import Checkpoint
from worker.loading.pooling_recipe import find_task
from worker.options import Task, WorkerOptions


def check_paths_exist(options: WorkerOptions) -> None:
    """Raise the LoadError that loading would, if a model or template does not exist."""
    if options.chat_template:
        read_template_file(options.chat_template)
    Checkpoint.require(options.model_path, options.revision)
    adapter_paths = [adapter.partition("=")[2] for adapter in options.lora]
    for name in (options.tokenizer, options.draft_model, *adapter_paths):
        if name:
            Checkpoint.require(name)


def task_of(options: WorkerOptions) -> Task:
    """Return what a model will be served for."""
    return find_task(Checkpoint.find(options.model_path, options.revision), options)
