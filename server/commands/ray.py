"""`tokenwell ray`: replicas on Ray Serve.

Only plain settings travel. Each replica builds its own worker and app, so nothing that a
checkpoint's code defines is ever pickled.
"""

import math
import os
import signal
import threading
from pathlib import Path
from typing import Any

from server.logs import configure_logs
from server.settings import RaySettings, Settings
from worker.errors import TokenwellError, summary

_HEALTH_SECONDS = 2


class Replica:
    def __init__(self, values: dict[str, Any]) -> None:
        from server.commands.process import load_worker
        from server.http.state import State

        settings = Settings(**values)
        configure_logs(settings.log_format, settings.log_level)
        self._state = State(load_worker(settings), settings)

    def __serve_build_asgi_app__(self) -> Any:
        from server.app import create_app

        return create_app(self._state)

    def check_health(self) -> None:
        if ailment := self._state.ailment():
            raise RuntimeError(ailment)


def with_gpu_share(settings: RaySettings, gpus: float) -> RaySettings:
    """Ray only counts fractions of a GPU: a replica must itself keep to its part of the memory."""
    most, each = settings.max_replicas or settings.replicas, settings.gpus_per_replica
    if each is None:  # a reserved GPU becomes cuda:0, so a named one is not reserved
        reserves = gpus >= 1 and settings.device in ("auto", "cuda")
        each = math.floor(1e4 / math.ceil(most / int(gpus))) / 1e4 if reserves else 0
    share = min(settings.gpu_memory_utilization, each or 1 / most)
    return settings.model_copy(update={"gpus_per_replica": each, "gpu_memory_utilization": share})


def deployment_options(settings: RaySettings) -> dict[str, Any]:
    options: dict[str, Any] = {
        "name": "tokenwell",
        # Ray's default of 5 would cap the batch; the engine's own queue does the limiting.
        "max_ongoing_requests": 2 * (settings.max_batch_size + settings.max_queue),
        "graceful_shutdown_timeout_s": settings.shutdown_grace,
        "health_check_period_s": _HEALTH_SECONDS,
        "ray_actor_options": {
            "num_cpus": settings.cpus_per_replica,
            "num_gpus": settings.gpus_per_replica,
        },
    }
    if settings.max_replicas is None:
        return {**options, "num_replicas": settings.replicas}
    scaling = {
        "min_replicas": settings.replicas,
        "max_replicas": settings.max_replicas,
        "target_ongoing_requests": settings.target_requests or settings.max_batch_size,
    }
    return {**options, "autoscaling_config": scaling}


def replica_settings(settings: RaySettings) -> dict[str, Any]:
    values = settings.model_dump(mode="json", include=set(Settings.model_fields))
    values["api_key"] = settings.api_key and settings.api_key.get_secret_value()
    values["threads"] = settings.threads or max(1, int(settings.cpus_per_replica))
    # A replica has another working directory.
    for name in ("model_path", "draft_model", "chat_template"):
        if values[name] and Path(values[name]).expanduser().exists():
            values[name] = str(Path(values[name]).expanduser().resolve())
    return values


def run_on_ray(settings: RaySettings) -> int:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        import ray
        from ray import serve
    except ImportError:
        raise TokenwellError('Ray is not installed: run `pip install ".[ray]"`.') from None
    from server.commands.serve import announce, bind, log_access

    if (settings.max_replicas or settings.replicas) < settings.replicas:
        raise TokenwellError("--max-replicas is less than --replicas.")
    log_access(settings)
    port = settings.port
    if settings.ray_address:
        ray.init(settings.ray_address)
    else:
        with bind(settings) as probe:
            port = probe.getsockname()[1]
        ray.init("local", include_dashboard=False, _node_ip_address="127.0.0.1")
    try:
        settings = with_gpu_share(settings, ray.cluster_resources().get("GPU", 0))
        if not settings.ray_address:
            _require_resources(ray.cluster_resources(), settings)
        serve.start(http_options={"host": settings.host, "port": port})
        deployment = serve.deployment(serve.ingress()(Replica), **deployment_options(settings))
        try:
            serve.run(deployment.bind(replica_settings(settings)), name="tokenwell")
        except RuntimeError as error:
            raise TokenwellError(f"The replicas did not start: {summary(error)}") from error
        announce(settings, port)
        _wait_for_signal()
        serve.delete("tokenwell")
    except KeyboardInterrupt:
        return 130
    finally:
        ray.shutdown()
    return 0


def _require_resources(have: dict[str, float], settings: RaySettings) -> None:
    """Ray would wait for ever for them."""
    for kind, each in (("CPU", settings.cpus_per_replica), ("GPU", settings.gpus_per_replica)):
        if each and each * settings.replicas > have.get(kind, 0):
            raise TokenwellError(
                f"{settings.replicas} replica(s) need {each * settings.replicas:g} {kind}s, "
                f"and this machine has {have.get(kind, 0):g}."
            )


def _wait_for_signal() -> None:
    stop = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stop.set())
    while not stop.wait(0.5):
        pass
