"""One replica: a worker and an app of its own, whose metrics also go to Ray."""

from typing import Any

from ray import serve
from ray.serve import metrics

from server.http.metrics import Record, Series
from server.logs import configure_logs
from server.settings import Settings


class Replica:
    def __init__(self, values: dict[str, Any]) -> None:
        from server.commands.process import load_worker
        from server.http.state import State

        settings = Settings(**values)
        configure_logs(settings.log_format, settings.log_level)
        name = serve.get_replica_context().replica_id.unique_id
        self._state = State(load_worker(settings), settings, name, _in_ray)

    def __serve_build_asgi_app__(self) -> Any:
        from server.app import create_app

        return create_app(self._state)

    def check_health(self) -> None:
        self._state.metrics.refresh()
        if ailment := self._state.ailment():
            raise RuntimeError(ailment)


def _in_ray(series: Series) -> Record:
    """Ray adds the replica's name as a label, and `ray_` before the metric's."""
    name, keys = series.name.replace(":", "_"), series.labels
    if series.kind == "histogram":
        method = metrics.Histogram(name, series.text, list(series.buckets), keys).observe
    elif series.kind == "counter":
        method = metrics.Counter(name, series.text, keys).inc
    else:
        method = metrics.Gauge(name, series.text, keys).set

    def record(value: float, *labels: str) -> None:
        if value or series.kind != "counter":  # it refuses to add nothing
            method(value, dict(zip(keys, labels, strict=True)))

    return record
