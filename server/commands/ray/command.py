"""`tokenwell ray` starts or joins a Ray cluster, and runs the replicas until a signal arrives.

Ray is an optional dependency, so it is imported only inside the functions.
"""

import logging
import os
import signal
import threading

from server.commands.loading import check_model_exists
from server.commands.ray.deployment import (
    DEPLOYMENT_NAME,
    deployment_options,
    replica_settings,
    with_gpu_share,
)
from server.commands.serve import announce_ready, bind_socket, log_api_key_status
from server.settings import RaySettings
from worker.api import TokenwellError, summarize_error

log = logging.getLogger(__name__)

_RAY_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_DEDUP_LOGS": "0",  # Deduplication would fold the lines of all requests into one.
    "RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH": "server.commands.ray.sessions.middlewares",
}


def run_on_ray(settings: RaySettings) -> int:
    """Serve until a signal arrives, and return the process's exit status."""
    for name, value in _RAY_ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    is_local_cluster = not settings.ray_address
    if is_local_cluster:  # Another cluster's nodes may have files that this machine lacks.
        check_model_exists(settings)
    try:
        import ray
        from ray import serve
    except ImportError:
        raise TokenwellError('Ray is not installed: run `pip install ".[ray]"`.') from None

    if settings.max_replicas is not None and settings.max_replicas < settings.replicas:
        raise TokenwellError("--max-replicas is less than --replicas.")
    log_api_key_status(settings)
    port = settings.port
    if is_local_cluster:
        with bind_socket(settings) as probe:  # This reports a port in use, and resolves port 0.
            port = probe.getsockname()[1]

    _connect(settings)
    try:
        resources = ray.cluster_resources()
        settings = with_gpu_share(settings, resources.get("GPU", 0))
        if is_local_cluster:
            _check_resources(settings, resources)
        _deploy(settings, port)
        for node in ray.nodes():
            log.info(
                "Ray gives a node's metrics at http://%s:%s/metrics",
                node["NodeManagerAddress"],
                node["MetricsExportPort"],
            )
        announce_ready(settings, port)
        _wait_for_signal()
        log.info("Shutting down")
        serve.delete(DEPLOYMENT_NAME)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    finally:
        ray.shutdown()
    return 0


def _connect(settings: RaySettings) -> None:
    """Join the cluster at --ray-address, or start one on this machine."""
    import ray

    try:
        if settings.ray_address:
            log.info("Joining the Ray cluster")
            ray.init(settings.ray_address)
        else:
            log.info("Starting Ray")
            ray.init(
                "local",
                include_dashboard=False,
                _node_ip_address="127.0.0.1",
                _metrics_export_port=settings.metrics_port,
            )
    except Exception as error:  # Ray raises a bare Exception if its node is slow to start.
        log.debug("Ray did not start", exc_info=True)
        raise TokenwellError(f"Ray did not start: {summarize_error(error)}") from error


def _check_resources(settings: RaySettings, resources: dict[str, float]) -> None:
    """Raise if this machine has too few CPUs or GPUs. Ray would wait for them forever."""
    per_replica = {"CPU": settings.cpus_per_replica, "GPU": settings.gpus_per_replica or 0}
    for resource, amount in per_replica.items():
        needed = amount * settings.replicas
        available = resources.get(resource, 0)
        if needed > available:
            raise TokenwellError(
                f"{settings.replicas} replica(s) need {needed:g} {resource}s, "
                f"and this machine has {available:g}."
            )


def _deploy(settings: RaySettings, port: int) -> None:
    """Start Ray Serve's proxy and the replicas, and wait until they are ready."""
    from ray import serve

    from server.commands.ray.replica import Replica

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
        serve.run(deployment.bind(replica_settings(settings)), name=DEPLOYMENT_NAME)
    except RuntimeError as error:
        raise TokenwellError(f"The replicas did not start: {summarize_error(error)}") from error


def _wait_for_signal() -> None:
    signaled = threading.Event()
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda *_: signaled.set())
    while not signaled.wait(0.5):  # On Windows, a signal cannot interrupt a wait with no timeout.
        pass
