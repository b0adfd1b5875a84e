"""This module holds the models that a server serves, and chooses the one for a request."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from server.http.errors import HTTPError
from server.http.metrics import Metrics
from server.settings import Settings
from worker.api import RequestError, Task, UnknownModelError

if TYPE_CHECKING:  # Importing it imports torch, which takes seconds.
    from worker.api.model_worker import ModelWorker

_ADVICE_BY_TASK = {
    "generate": "a model that generates text",
    "embed": "an embedder, such as sentence-transformers/all-MiniLM-L6-v2",
    "rerank": "a reranker, such as cross-encoder/ms-marco-MiniLM-L6-v2",
}


@dataclass(frozen=True)
class ServedModel:
    """This is one worker, with its own settings and metrics."""

    worker: "ModelWorker"
    settings: Settings
    metrics: Metrics

    @property
    def name(self) -> str:
        return self.settings.model_name

    @property
    def names(self) -> list[str]:
        """Return the name of the model, and then those of its LoRA adapters."""
        return [self.name, *self.worker.info.adapters]


def choose_model(
    models: list[ServedModel], name: str | None, task: Task | None, *, strict: bool
) -> ServedModel:
    """Return the model that a request names, or whose adapter it names. None is any task.

    A request that names none gets the first model that can do the task. So does a request with an
    unknown name, as long as that leaves no doubt: there is one such model, it has no adapters, and
    on a `strict` route it has no --served-model-name.
    """
    for model in models:
        if name in model.names:
            served_for = model.worker.info.task
            if task not in (None, served_for):
                raise RequestError(f"it is served to {served_for}, and cannot {task}", "model")
            return model

    able = [model for model in models if task in (None, model.worker.info.task)]
    if not able:
        assert task is not None
        raise HTTPError(
            404,
            f"No model of this server can {task}. Add {_ADVICE_BY_TASK[task]}, after the others in "
            "`tokenwell serve MODEL ...`.",
        )
    first = able[0]
    may_have_adapters = len(first.names) > 1 or first.settings.lora_dir is not None
    is_renamed = strict and first.settings.served_model_name is not None
    if name is not None and (len(able) > 1 or may_have_adapters or is_renamed):
        raise UnknownModelError([each for model in models for each in model.names])
    return first
