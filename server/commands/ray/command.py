"""`tokenwell ray`: replicas on Ray Serve.

Only plain settings travel. Each replica builds its own worker and app, so nothing that a
checkpoint's code defines is ever pickled.
"""

import logging
import math
import os
import signal
import threading
from pathlib import Path
from typing import Any

from server.commands.process import check_names
from server.settings import RaySettings, Settings
from worker.api import TokenwellError, summary

log = logging.getLogger(__name__)

_HEALTH_SECONDS = 2
_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_DEDUP_LOGS": "0",  # it would fold the lines of all requests into one
    "RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH": "server.commands.ray.sessions.middlewares",
}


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
        "request_router_config": {
            "request_router_class": "server.commands.ray.router.ConversationRouter"
        },
        "logging_config": {"enable_access_log": False},  # each request has a line of ours
        "ray_actor_options": {
            "num_cpus": settings.cpus_per_replica,
            "num_gpus": settings.gpus_per_replica,
        },
    }
    if settings.max_replicas is None:
        return {**options, "num_replicas": settings.replicas}
    brief = min(30, settings.scale_down_delay)
    scaling = {
        "min_replicas": settings.replicas,
        "max_replicas": settings.max_replicas,
        "target_ongoing_requests": settings.target_requests or settings.max_batch_size,
        "downscale_delay_s": settings.scale_down_delay,
        # Ray's own 30 s, unless replicas are to go more quickly than that.
        **dict.fromkeys(["upscale_delay_s", "look_back_period_s"], brief),
        "metrics_interval_s": brief / 3,
    }
    return {**options, "autoscaling_config": scaling}


def replica_settings(settings: RaySettings) -> dict[str, Any]:
    values = settings.model_dump(mode="json", include=set(Settings.model_fields))
    values["api_key"] = settings.api_key and settings.api_key.get_secret_value()
    values["threads"] = settings.threads or max(1, int(settings.cpus_per_replica))
    for name in ("model_path", "tokenizer", "draft_model", "chat_template"):
        values[name] = values[name] and _anywhere(values[name])
    pairs = (item.partition("=") for item in settings.lora)
    return values | {"lora": [f"{name}={_anywhere(path)}" for name, _, path in pairs]}


def _anywhere(name: str) -> str:
    """A replica has another working directory."""
    path = Path(name).expanduser()
    return str(path.resolve()) if path.exists() else name


def run_on_ray(settings: RaySettings) -> int:
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    if not settings.ray_address:  # another cluster's nodes may have files that this machine lacks
        check_names(settings)
    try:
        import ray
        from ray import serve
    except ImportError:
        raise TokenwellError('Ray is not installed: run `pip install ".[ray]"`.') from None
    from server.commands.ray.replica import Replica
    from server.commands.serve import announce, bind, log_access

    if (settings.max_replicas or settings.replicas) < settings.replicas:
        raise TokenwellError("--max-replicas is less than --replicas.")
    log_access(settings)
    port = settings.port
    if not settings.ray_address:
        with bind(settings) as probe:
            port = probe.getsockname()[1]
    _connect(settings)
    try:
        settings = with_gpu_share(settings, ray.cluster_resources().get("GPU", 0))
        if not settings.ray_address:
            _require_resources(ray.cluster_resources(), settings)
        log.info("Starting %d replica(s)", settings.replicas)
        serve.start(
            http_options={
                "host": settings.host,
                "port": port,
                "keep_alive_timeout_s": settings.keep_alive,
            }
        )
        deployment = serve.deployment(serve.ingress()(Replica), **deployment_options(settings))
        try:
            serve.run(deployment.bind(replica_settings(settings)), name="tokenwell")
        except RuntimeError as error:
            raise TokenwellError(f"The replicas did not start: {summary(error)}") from error
        for node in ray.nodes():
            where = node["NodeManagerAddress"], node["MetricsExportPort"]
            log.info("Ray gives a node's metrics at http://%s:%s/metrics", *where)
        announce(settings, port)
        _wait_for_signal()
        log.info("Shutting down")
        serve.delete("tokenwell")
    except KeyboardInterrupt:
        return 130
    finally:
        ray.shutdown()
    return 0


def _connect(settings: RaySettings) -> None:
    """Join the cluster at --ray-address, or start one on this machine."""
    import ray

    log.info("Joining the Ray cluster" if settings.ray_address else "Starting Ray")
    local = {"_node_ip_address": "127.0.0.1", "_metrics_export_port": settings.metrics_port}
    try:
        if settings.ray_address:
            ray.init(settings.ray_address)
        else:
            ray.init("local", include_dashboard=False, **local)
    except Exception as error:  # Ray raises a bare Exception if its node is slow to start
        log.debug("Ray did not start", exc_info=True)
        raise TokenwellError(f"Ray did not start: {summary(error)}") from error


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
