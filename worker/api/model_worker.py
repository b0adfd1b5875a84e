"""The server gets `ModelWorker` from here. Importing it imports torch, which takes seconds."""

from worker.model_worker import ModelWorker

__all__ = ["ModelWorker"]
