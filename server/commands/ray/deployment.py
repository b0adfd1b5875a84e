"""This module derives a Ray Serve deployment's options, and each replica's settings.

Only plain settings are sent to a replica, which builds its own worker and app. So nothing that a
checkpoint's code defines is ever pickled.
"""

import math
from pathlib import Path

from server.settings import RaySettings, Settings
from worker.api import Json

DEPLOYMENT_NAME = "tokenwell"
_HEALTH_CHECK_SECONDS = 2
_RAY_DEFAULT_UPSCALE_SECONDS = 30
_GPU_FRACTION_STEPS = 10_000  # Ray counts resources in ten-thousandths.
_PATH_SETTINGS = ("model_path", "tokenizer", "draft_model", "chat_template")


def with_gpu_share(settings: RaySettings, cluster_gpus: float) -> RaySettings:
    """Return the settings with each replica's GPU reservation and memory share filled in.

    Ray only counts fractions of a GPU. A replica must itself keep to its share of the memory.
    """
    max_replicas = settings.max_replicas or settings.replicas
    gpus_per_replica = settings.gpus_per_replica
    if gpus_per_replica is None:
        gpus_per_replica = _default_gpu_reservation(settings.device, max_replicas, cluster_gpus)
    # Replicas that reserve nothing may all be on one GPU.
    memory_share = gpus_per_replica or 1 / max_replicas
    return settings.model_copy(
        update={
            "gpus_per_replica": gpus_per_replica,
            "gpu_memory_utilization": min(settings.gpu_memory_utilization, memory_share),
        }
    )


def _default_gpu_reservation(device: str, max_replicas: int, cluster_gpus: float) -> float:
    """Return the largest fraction of one GPU that leaves room for all the replicas."""
    # A reserved GPU appears as cuda:0, so a device that is named by its index is not reserved.
    if cluster_gpus < 1 or device not in ("auto", "cuda"):
        return 0
    replicas_per_gpu = math.ceil(max_replicas / int(cluster_gpus))
    return math.floor(_GPU_FRACTION_STEPS / replicas_per_gpu) / _GPU_FRACTION_STEPS


def deployment_options(settings: RaySettings) -> Json:
    """Return the keyword arguments of `ray.serve.deployment`."""
    options: Json = {
        "name": DEPLOYMENT_NAME,
        # Ray's default of 5 would cap the batch. The engine's own queue does the limiting.
        "max_ongoing_requests": 2 * (settings.max_batch_size + settings.max_queue),
        "graceful_shutdown_timeout_s": settings.shutdown_grace,
        "health_check_period_s": _HEALTH_CHECK_SECONDS,
        "request_router_config": {
            "request_router_class": "server.commands.ray.router.ConversationRouter"
        },
        "logging_config": {"enable_access_log": False},  # We log a line for each request ourselves.
        "ray_actor_options": {
            "num_cpus": settings.cpus_per_replica,
            "num_gpus": settings.gpus_per_replica,
        },
    }
    if settings.max_replicas is None:
        options["num_replicas"] = settings.replicas
    else:
        options["autoscaling_config"] = _autoscaling_config(settings)
    return options


def _autoscaling_config(settings: RaySettings) -> Json:
    # Ray's default applies, unless replicas are to be removed more quickly than that.
    reaction_seconds = min(_RAY_DEFAULT_UPSCALE_SECONDS, settings.scale_down_delay)
    return {
        "min_replicas": settings.replicas,
        "max_replicas": settings.max_replicas,
        "target_ongoing_requests": settings.target_requests or settings.max_batch_size,
        "downscale_delay_s": settings.scale_down_delay,
        "upscale_delay_s": reaction_seconds,
        "look_back_period_s": reaction_seconds,
        "metrics_interval_s": reaction_seconds / 3,
    }


def replica_settings(settings: RaySettings) -> Json:
    """Return the values of a replica's `Settings`, as plain JSON."""
    values = settings.model_dump(mode="json", include=set(Settings.model_fields))
    if settings.api_key:  # The dump has only asterisks.
        values["api_key"] = settings.api_key.get_secret_value()
    values["threads"] = settings.threads or max(1, int(settings.cpus_per_replica))

    for name in _PATH_SETTINGS:
        if values[name]:
            values[name] = _absolute_if_local(values[name])
    if settings.disk_cache_dir:  # It may not exist yet.
        values["disk_cache_dir"] = str(settings.disk_cache_dir.expanduser().resolve())
    values["lora"] = []
    for adapter in settings.lora:
        name, _, path = adapter.partition("=")
        values["lora"].append(f"{name}={_absolute_if_local(path)}")
    return values


def _absolute_if_local(name_or_path: str) -> str:
    """Make a local path absolute, because a replica has a different working directory."""
    path = Path(name_or_path).expanduser()
    if path.exists():
        return str(path.resolve())
    return name_or_path
