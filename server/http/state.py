"""This module holds the state that all requests share."""

import time
from dataclasses import replace
from typing import TYPE_CHECKING

from server.http.lanes import PreparationLanes
from server.http.metrics import Metrics, MetricsBackend
from server.settings import Settings
from worker.api import EngineClient, EngineStats, UnknownModelError

if TYPE_CHECKING:  # Importing it imports torch, which takes seconds.
    from worker.api.model_worker import ModelWorker


class ServerState:
    """One server has one state: its engine client, settings, metrics and counts of requests."""

    def __init__(
        self,
        worker: "ModelWorker",
        settings: Settings,
        replica_name: str | None = None,
        extra_metrics_backend: MetricsBackend | None = None,
    ) -> None:
        """Only a replica on Ray Serve has a `replica_name` and an `extra_metrics_backend`."""
        self.engine_client = worker.client
        self.model_info = worker.info
        self.settings = settings
        self.replica_name = replica_name
        self.lanes = PreparationLanes()

        build_info = {
            "dtype": worker.info.dtype,
            "device": worker.info.device,
            "runner": worker.info.runner,
            "kernels": worker.info.kernels,
        }
        self.metrics = Metrics(
            self.engine_stats, settings.model_name, build_info, extra_metrics_backend
        )
        self.engine_client.set_stat_logger(self.metrics)

        self.started_at = int(time.time())
        self.draining = False  # A draining server finishes its requests, and takes no new ones.
        self.open_requests = 0
        self.ended_requests = 0
        self.num_preparing = 0  # These requests are in a preparation lane, or waiting for one.
        self.large_body_bytes = 0  # Large bodies count while they upload and wait to be parsed.

    @property
    def model_names(self) -> list[str]:
        """Return the name of the base model, and then those of its LoRA adapters."""
        return [self.settings.model_name, *self.model_info.adapters]

    def engine_client_for(self, model_name: str | None, *, strict: bool) -> EngineClient:
        """Return the client for the model or adapter that a request names.

        An unknown name is an error if there are adapters, or if the route is `strict` and
        --served-model-name is set. Otherwise any name means the one model.
        """
        adapters = self.model_info.adapters
        if model_name in adapters:
            return self.engine_client.for_model(model_name)
        name_must_match = adapters or (strict and self.settings.served_model_name)
        if name_must_match and model_name not in (None, self.settings.model_name):
            raise UnknownModelError(self.model_names)
        return self.engine_client

    def engine_stats(self) -> EngineStats:
        """Return the engine's statistics, with the requests in preparation counted as waiting."""
        stats = self.engine_client.stats()
        return replace(stats, waiting=stats.waiting + self.num_preparing)

    def health_error(self) -> str | None:
        """Return why this server should be restarted or get no more requests, or None if well."""
        stats = self.engine_client.stats()
        if stats.failure:
            return stats.failure
        if self.draining:
            return "The server is shutting down."
        if stats.step_seconds > self.settings.step_timeout:
            return f"One step has taken {stats.step_seconds:.0f} s (--step-timeout)."
        return None
