"""A replica is a Ray actor with a model and an app of its own. Its metrics also go to Ray."""

from ray import serve
from ray.serve import metrics
from starlette.types import ASGIApp

from server.http.metrics import MetricSpec, Recorder
from server.logs import configure_logs
from server.settings import Settings
from worker.api import Json


class Replica:
    """Ray Serve creates one of these in each replica's process, and calls its methods by name."""

    def __init__(self, setting_values: Json) -> None:
        from server.commands.loading import load_workers
        from server.http.state import ServerState

        settings = Settings(**setting_values)
        configure_logs(settings.log_format, settings.log_level)
        replica_name = serve.get_replica_context().replica_id.unique_id
        self._state = ServerState(
            load_workers(settings), settings, replica_name, _create_ray_metric
        )

    def __serve_build_asgi_app__(self) -> ASGIApp:
        from server.app import create_app

        return create_app(self._state)

    def check_health(self) -> None:
        """Raise if Ray should restart this replica. Ray's regular call also updates the gauges."""
        self._state.models[0].metrics.update_gauges()
        if health_error := self._state.health_error():
            raise RuntimeError(health_error)


def _create_ray_metric(spec: MetricSpec) -> Recorder:
    """Create a metric in Ray, which puts `ray_` before its name and adds the replica as a label."""
    name = spec.name.replace(":", "_")
    if spec.kind == "histogram":
        update = metrics.Histogram(name, spec.description, list(spec.buckets), spec.labels).observe
    elif spec.kind == "counter":
        update = metrics.Counter(name, spec.description, spec.labels).inc
    else:
        update = metrics.Gauge(name, spec.description, spec.labels).set

    def record(value: float, *label_values: str) -> None:
        if spec.kind == "counter" and value == 0:  # Ray's counters refuse to add zero.
            return
        update(value, dict(zip(spec.labels, label_values, strict=True)))

    return record
