"""Two replicas on a local Ray cluster.

Ray listens on every interface and probes outside addresses, so the cluster runs in a network
namespace that has only loopback: the test starts itself again inside one.
"""

import importlib.util
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from server.commands.ray import deployment_options, replica_settings, with_gpu_share
from server.settings import RaySettings, Settings
from tests.live import command, process
from tests.old_code import recipes
from tests.support import PATIENCE, ROOT, wait_for

ISOLATED = [
    "unshare",
    "--net",
    "--map-root-user",
    "sh",
    "-c",
    'ip link set lo up && exec "$@"',
    "-",
]


def test_only_plain_settings_travel():
    settings = RaySettings(api_key="k", max_replicas=4, gpus_per_replica=0.5, chat_template="a")
    values = json.loads(json.dumps(replica_settings(settings)))
    assert Settings(**values).api_key.get_secret_value() == "k"
    options = deployment_options(settings)
    assert options["max_ongoing_requests"] > settings.max_batch_size + settings.max_queue
    assert (
        options["autoscaling_config"]["max_replicas"],
        options["ray_actor_options"]["num_gpus"],
    ) == (4, 0.5)


@pytest.mark.parametrize(
    ("flags", "gpus", "reserved", "memory"),
    [
        ({}, 4, 1, 1),
        ({"replicas": 2}, 0, 0, 0.5),
        ({"replicas": 3}, 1, 0.3333, 0.3333),
        ({"max_replicas": 3}, 2, 0.5, 0.5),
        ({"replicas": 2, "gpus_per_replica": 0.25}, 1, 0.25, 0.25),
        ({"replicas": 2, "gpus_per_replica": 2, "gpu_memory_utilization": 0.8}, 4, 2, 0.8),
        ({"replicas": 4, "gpus_per_replica": 0}, 2, 0, 0.25),
        ({"replicas": 2, "device": "cuda:1"}, 2, 0, 0.5),
        ({"device": "cpu"}, 2, 0, 1),
    ],
)
def test_a_replica_keeps_to_its_share_of_a_gpu(flags, gpus, reserved, memory):
    settings = with_gpu_share(RaySettings(**flags), gpus)
    assert deployment_options(settings)["ray_actor_options"]["num_gpus"] == reserved
    assert (
        Settings(**replica_settings(settings)).worker_options()["gpu_memory_utilization"] == memory
    )


def test_two_replicas(old_checkpoint):
    if not importlib.util.find_spec("ray"):
        pytest.skip("needs the ray extra")
    if sys.platform != "linux" or subprocess.run([*ISOLATED, "true"]).returncode:
        pytest.skip("needs a network namespace")
    scenario = [sys.executable, "-m", "tests.server.commands.test_ray", old_checkpoint("glm4")]
    subprocess.run([*ISOLATED, *scenario], cwd=ROOT, check=True, timeout=300)


def run_scenario(folder):
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", PYTHONPATH=str(ROOT))
    flags = ["--model-path", folder, "--dtype", "float32", "--port", 0, "--max-model-len", 60000]
    with process(command("ray", *flags, "--replicas", 2, "--cpus-per-replica", 0.5)) as (
        child,
        url,
    ):
        client = httpx.Client(base_url=url, timeout=PATIENCE, trust_env=False)
        greedy = {"temperature": 0, "ignore_eos": True}

        def ids(prompt):
            response = client.post(
                "/generate", json={"prompt": prompt, "max_new_tokens": 24, **greedy}
            )
            return response.json()["token_ids"] if response.status_code == 200 else None

        def running():
            lines = (line for _ in range(20) for line in client.get("/metrics").text.splitlines())
            return {
                float(x.split()[-1]) for x in lines if x.startswith("vllm:num_requests_running")
            }

        expected = recipes.recorded()["glm4"]["outputs"]
        with ThreadPoolExecutor(12) as pool:
            assert list(pool.map(ids, recipes.PROMPTS * 8)) == expected * 8

        body = {"prompt": "a", "max_new_tokens": 59000, **greedy}
        request = client.build_request("POST", "/generate_stream", json=body)
        streams = [client.send(request, stream=True) for _ in range(16)]
        assert max(running()) > 5  # batched, beyond Ray's default limit
        for response in streams:
            response.close()
        wait_for(lambda: running() == {0})

        body["max_new_tokens"] = 3000
        request = client.build_request("POST", "/generate_stream", json=body)
        streams = [client.send(request, stream=True) for _ in range(8)]
        family = psutil.Process(child.pid).children(recursive=True)
        replicas = [p for p in family if "ServeReplica" in " ".join(p.cmdline())]
        assert len(replicas) == 2
        replicas[0].kill()
        with ThreadPoolExecutor(8) as pool:
            assert set(pool.map(finishes, streams)) == {True, False}
        wait_for(lambda: [ids(prompt) for prompt in recipes.PROMPTS] == expected)
    assert child.returncode == 0
    wait_for(lambda: not any(p.is_running() and p.status() != "zombie" for p in family))


def finishes(response):
    try:
        return b"finish_reason" in response.read()
    except httpx.RemoteProtocolError:  # a time-out, which would be a hang, is not caught
        return False


if __name__ == "__main__":
    run_scenario(sys.argv[1])
