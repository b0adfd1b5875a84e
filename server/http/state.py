"""What all requests share."""

import time
from typing import TYPE_CHECKING

from server.http.metrics import Metrics
from server.settings import Settings

if TYPE_CHECKING:
    from worker import ModelWorker


class Service:
    def __init__(self, worker: "ModelWorker", settings: Settings) -> None:
        self.worker = worker
        self.settings = settings
        self.metrics = Metrics(worker.engine, settings.model_name)
        self.started_at = int(time.time())
        self.draining = False
        self.open_requests = 0

    def ailment(self) -> str | None:
        """Why this server should be restarted, or get no more requests."""
        engine = self.worker.engine
        if engine.failure or self.draining:
            return engine.failure or "The server is shutting down."
        if (seconds := engine.load().step_seconds) > self.settings.step_timeout:
            return f"One step has taken {seconds:.0f} s (--step-timeout)."
        return None
