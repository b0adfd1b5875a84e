"""This module holds the state that all requests share."""

import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from server.http.lanes import PreparationLanes
from server.http.metrics import Metrics, MetricsBackend
from server.http.served_models import ServedModel
from server.settings import Settings
from worker.api import EngineStats

if TYPE_CHECKING:  # Importing it imports torch, which takes seconds.
    from worker.api.model_worker import ModelWorker


class ServerState:
    """One server has one state: its models, its settings, and its counts of requests."""

    def __init__(
        self,
        workers: Sequence[tuple["ModelWorker", Settings]],
        settings: Settings,
        replica_name: str | None = None,
        extra_metrics_backend: MetricsBackend | None = None,
    ) -> None:
        """Each worker comes with its own settings. The last two arguments are for Ray Serve."""
        self.settings = settings
        self.replica_name = replica_name
        self.lanes = PreparationLanes()
        self.models: list[ServedModel] = []
        for worker, model_settings in workers:
            self._add_model(worker, model_settings, extra_metrics_backend)

        self.started_at = int(time.time())
        self.draining = False  # A draining server finishes its requests, and takes no new ones.
        self.open_requests = 0
        self.ended_requests = 0
        self.num_preparing = 0  # These requests are in a preparation lane, or waiting for one.
        self.large_body_bytes = 0  # Large bodies count until their requests have been prepared.

    def engine_stats(self, index: int = 0) -> EngineStats:
        """Return an engine's statistics. Requests in preparation count as waiting for the first."""
        stats = self.models[index].worker.client.stats()
        if index > 0:
            return stats
        return replace(stats, waiting=stats.waiting + self.num_preparing)

    @property
    def has_dead_engine(self) -> bool:
        return any(model.worker.client.stats().died for model in self.models)

    def stop_engines(self, reason: str) -> None:
        for model in self.models:
            model.worker.client.stop(reason)

    def health_error(self) -> str | None:
        """Return why this server should be restarted or get no more requests, or None if well."""
        for model in self.models:
            if error := self._health_error_of(model):
                return error if len(self.models) == 1 else f"{model.name}: {error}"
        return None

    def _health_error_of(self, model: ServedModel) -> str | None:
        stats = model.worker.client.stats()
        if stats.failure:
            return stats.failure
        if self.draining:
            return "The server is shutting down."
        if stats.step_seconds > self.settings.step_timeout:
            return f"One step has taken {stats.step_seconds:.0f} s (--step-timeout)."
        return None

    def _add_model(
        self, worker: "ModelWorker", settings: Settings, extra_backend: MetricsBackend | None
    ) -> None:
        build_info = {
            "dtype": worker.info.dtype,
            "device": worker.info.device,
            "runner": worker.info.runner,
            "kernels": worker.info.kernels,
        }
        get_stats = partial(self.engine_stats, len(self.models))
        metrics = Metrics(get_stats, settings.model_name, build_info, extra_backend)
        worker.client.set_stat_logger(metrics)
        self.models.append(ServedModel(worker, settings, metrics))
