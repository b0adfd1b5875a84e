"""The server gets `ModelWorker` from here. Importing it imports torch, which takes seconds."""

from worker.adapter_loading import AdapterLoader
from worker.model_worker import ModelWorker
from worker.sharing import SharedResources

__all__ = ["AdapterLoader", "ModelWorker", "SharedResources"]
