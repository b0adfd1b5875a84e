"""What all requests share."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import TYPE_CHECKING

from server.http.metrics import Metrics, Record, Series
from server.settings import Settings
from worker.api import EngineClient, EngineStats, UnknownModelError

if TYPE_CHECKING:
    from worker.api.model_worker import ModelWorker


class State:
    def __init__(
        self,
        worker: "ModelWorker",
        settings: Settings,
        replica: str | None = None,
        mirror: Callable[[Series], Record] | None = None,
    ) -> None:
        """The last two are for one of several replicas."""
        self.client = worker.client
        self.info = worker.info
        self.settings = settings
        self.replica = replica
        build = {key: getattr(self.info, key) for key in ("dtype", "device", "runner", "kernels")}
        self.metrics = Metrics(self.load, settings.model_name, build, mirror)
        self.client.set_stat_logger(self.metrics)
        self.started_at = int(time.time())
        self.draining = False
        self.open_requests = self.ended_requests = 0
        self.preparing = 0
        self.large_body_bytes = 0  # uploading, or waiting to be read
        # Requests that are slow to prepare take turns, whether for the size of their bodies or for
        # their grammars. They then cost one peak of memory, and delay no quick request.
        self.quick_lane = ThreadPoolExecutor(4, "tokenwell-intake")
        self.slow_lane = ThreadPoolExecutor(1, "tokenwell-intake")

    @property
    def models(self) -> list[str]:
        return [self.settings.model_name, *self.info.adapters]

    def client_for(self, model: str | None, strict: bool) -> EngineClient:
        """A wrong name matters if there are adapters or, if `strict`, a --served-model-name."""
        if model in self.info.adapters:
            return self.client.for_model(model)
        matters = self.info.adapters or (strict and self.settings.served_model_name)
        if matters and model not in (None, self.settings.model_name):
            raise UnknownModelError(self.models)
        return self.client

    def load(self) -> EngineStats:
        load = self.client.stats()
        return replace(load, waiting=load.waiting + self.preparing)

    def ailment(self) -> str | None:
        """Why this server should be restarted, or get no more requests."""
        load = self.client.stats()
        if load.failure or self.draining:
            return load.failure or "The server is shutting down."
        if load.step_seconds > self.settings.step_timeout:
            return f"One step has taken {load.step_seconds:.0f} s (--step-timeout)."
        return None
