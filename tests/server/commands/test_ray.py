"""These tests cover `tokenwell ray`: its options, its routing, and replicas on a local cluster.

Ray listens on every interface and probes outside addresses, so the cluster runs in a network
namespace that has only loopback: the test starts itself again inside one.
"""

import asyncio
import contextlib
import importlib.util
import json
import os
import secrets
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from server.commands.ray.affinity import PrefixAffinity
from server.commands.ray.deployment import deployment_options, replica_settings, with_gpu_share
from server.commands.ray.sessions import SessionIdMiddleware, hash_prefixes
from server.settings import RaySettings, Settings
from tests.live import command, process
from tests.old_code import recipes
from tests.support import PATIENCE, ROOT, wait_for

TOKEN = secrets.token_hex(32)  # of the tests' own clusters
CLUSTER_METRICS = "http://127.0.0.1:9464/metrics"
SCENARIO_SECONDS = 400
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


def test_a_conversation_stays_unless_its_replica_is_much_busier():
    def turns(*texts):
        return {"messages": [{"content": text} for text in ("Be brief.", *texts)]}

    affinity = PrefixAffinity()
    idle = {"a": 0, "b": 0}

    def choose(body, loads=idle):
        return affinity.choose(hash_prefixes(body), loads)

    assert [choose(turns(text)) for text in "wxyz"] == ["a", "b", "a", "b"]
    assert (
        choose(turns([{"text": "x", "cache_control": {}}], "So.", "Go on."), {"a": 0, "b": 8})
        == "b"
    )
    assert choose(turns("z", "So.", "Go on."), {"a": 1, "b": 11}) == "a"
    assert choose(turns("z", "So.", "Go on.", "So.", "And?"), {"a": 1, "b": 0}) == "a"
    assert choose(turns("w", "So.", "Go on."), {"b": 9, "c": 0}) == "c"
    home = choose({"prompt": "well " * 30})
    assert {choose({"prompt": "well " * 30 + more * 99}) for more in "abc"} == {home}


def test_a_billing_line_does_not_change_a_conversations_hashes():
    def hashes(checksum, instructions):
        texts = [f"x-anthropic-billing-header: cch={checksum};", instructions]
        system = [{"type": "text", "text": text} for text in texts]
        return hash_prefixes({"system": system, "messages": [{"content": "Hi"}]})

    assert hashes(1, "Be brief.") == hashes(2, "Be brief.") != hashes(1, "Be kind.")


def pass_through_proxy(chunks, headers=()):
    """Post a body through the proxy's middleware. Return the headers and body that come out."""
    messages = [{"body": chunk, "more_body": True} for chunk in chunks]
    messages[-1]["more_body"] = False
    seen_headers = {}
    seen_body = bytearray()

    async def receive_from_client():
        return messages.pop(0)

    async def replica(scope, receive, send):
        seen_headers.update(scope["headers"])
        for _ in chunks:
            seen_body.extend((await receive())["body"])

    scope = {"method": "POST", "headers": list(headers)}
    asyncio.run(SessionIdMiddleware(replica)(scope, receive_from_client, None))
    return seen_headers, seen_body


def test_the_proxy_adds_a_session_id_and_passes_the_body_on():
    conversation = {"messages": [{"content": "Be brief."}, {"content": "Hi"}]}
    body = json.dumps(conversation).encode()
    session_id = ",".join(hash_prefixes(conversation)).encode()
    assert pass_through_proxy([body[:9], body[9:]]) == ({b"x-session-id": session_id}, body)

    clients_header = {b"x-session-id": b"mine"}
    assert pass_through_proxy([body], clients_header.items()) == (clients_header, body)
    for chunks in ([b"{"], [b"[]"], [b" " * 1_000_001, body]):
        assert pass_through_proxy(chunks) == ({}, b"".join(chunks))


def run_isolated(module, *arguments):
    """Run a module in a network namespace that has only loopback."""
    if not importlib.util.find_spec("ray"):
        pytest.skip("needs the ray extra")
    if sys.platform != "linux" or subprocess.run([*ISOLATED, "true"]).returncode:
        pytest.skip("needs a network namespace")
    run = [sys.executable, "-m", module, *arguments]
    subprocess.run([*ISOLATED, *run], cwd=ROOT, check=True, timeout=SCENARIO_SECONDS + 2 * PATIENCE)


@pytest.mark.slow
def test_a_conversation_outlasts_a_missed_probe():
    run_isolated(f"{__package__}.missed_probes")


@pytest.mark.parametrize("scenario", ["two_replicas", "autoscaling"])
@pytest.mark.slow
@pytest.mark.extended
def test_on_a_cluster(old_checkpoint, tmp_path, scenario):
    log = tmp_path / "log"
    log.touch()
    try:
        run_isolated(__name__, scenario, old_checkpoint("glm4"), log)
    finally:
        print(log.read_text()[-3000:])


@contextlib.contextmanager
def cluster(folder, log, *more):
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_AUTH_TOKEN=TOKEN, PYTHONPATH=str(ROOT))
    os.environ["RAY_metrics_report_interval_ms"] = "1000"  # noqa: SIM112
    flags = [folder, "--dtype", "float32", "--port", 0, "--max-model-len", 60000]
    arguments = command("ray", *flags, "--cpus-per-replica", 0.5, "--metrics-port", 9464, *more)
    with log.open("w") as errors, process(arguments, stderr=errors) as (child, url):
        threading.Thread(target=child.stdout.read, daemon=True).start()
        yield child, httpx.Client(base_url=url, timeout=PATIENCE, trust_env=False)


def replicas_of(child):
    def is_replica(process):
        with contextlib.suppress(psutil.Error):
            return "ServeReplica" in " ".join(process.cmdline())

    return list(filter(is_replica, psutil.Process(child.pid).children(recursive=True)))


def samples(client, url, name):
    text = client.get(url, headers={"Authorization": f"Bearer {TOKEN}"}).text
    families = text_string_to_metric_families(text)
    return [sample for family in families for sample in family.samples if sample.name == name]


def converse(client, log):
    """Hold eight conversations of four turns. Their requests must be the cluster's first."""

    def conversation(number):
        turns = [{"role": "system", "content": "Be brief."}]
        usages = []
        for turn in range(4):
            turns.append({"role": "user", "content": f"{number} Is the old well dry? " * 3})
            body = {"messages": turns, "max_tokens": 5, "ignore_eos": True}
            named = {"x-request-id": f"turn-{number}-{turn}"}
            reply = client.post("/v1/chat/completions", json=body, headers=named).json()
            turns.append(reply["choices"][0]["message"])
            usages.append(reply["usage"])
        cached = [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages[1:]]
        return [
            count >= before["prompt_tokens"] for count, before in zip(cached, usages, strict=False)
        ]

    with ThreadPoolExecutor(8) as pool:
        hits = [hit for some in pool.map(conversation, range(8)) for hit in some]
    print(f"{sum(hits)} of {len(hits)} later turns found their prefix")
    assert sum(hits) >= 0.9 * len(hits)

    def generated():
        found = samples(client, CLUSTER_METRICS, "ray_tokenwell_generated_tokens_total")
        return {sample.labels["replica"]: sample.value for sample in found}

    def all_counted():
        with contextlib.suppress(httpx.ConnectError):  # Ray's exporter starts in its own time
            return sum(generated().values()) == 32 * 5

    wait_for(all_counted)
    tokens_by_replica = generated()
    assert len(tokens_by_replica) == 2 and min(tokens_by_replica.values()) >= 20, tokens_by_replica
    for _ in range(6):
        [local_sample] = samples(client, "/metrics", "tokenwell_generated_tokens_total")
        assert local_sample.value == tokens_by_replica[local_sample.labels["replica"]]
    wait_for(lambda: log.read_text().count("id=turn-") == 32)


def autoscaling(folder, log):
    """Slow uploads make the load: they are open requests, and leave the core to a new replica."""
    flags = ("--max-replicas", 2, "--target-requests", 2, "--scale-down-delay", 3)
    body = {
        "prompt": recipes.PROMPTS[0],
        "max_new_tokens": 24,
        "temperature": 0,
        "ignore_eos": True,
    }
    expected = recipes.recorded()["glm4"]["outputs"][0]
    grown = threading.Event()
    answered = set()

    def slowly():
        yield b" "
        grown.wait(4 * PATIENCE)
        yield json.dumps(body).encode()

    def upload(_):
        return client.post("/generate", content=slowly())

    def serving_with(count):
        assert client.post("/generate", json=body).json()["token_ids"] == expected
        [local_sample] = samples(client, "/metrics", "tokenwell_generated_tokens_total")
        if local_sample.value:
            answered.add(local_sample.labels["replica"])
        time.sleep(0.3)
        return len(replicas_of(child)) == count

    with cluster(folder, log, *flags, "--client-timeout", 300) as (child, client):
        assert serving_with(1)
        with ThreadPoolExecutor(6) as pool:
            uploads = pool.map(upload, range(6))
            try:
                wait_for(lambda: serving_with(2))
                wait_for(lambda: serving_with(2) and len(answered) == 2)
            finally:
                grown.set()
            assert [response.json()["token_ids"] for response in uploads] == [expected] * 6
        wait_for(lambda: serving_with(1))


def two_replicas(folder, log):
    with cluster(folder, log, "--replicas", 2) as (child, client):
        converse(client, log)
        greedy = {"temperature": 0, "ignore_eos": True}

        def ids(prompt):
            response = client.post(
                "/generate", json={"prompt": prompt, "max_new_tokens": 24, **greedy}
            )
            return response.json()["token_ids"] if response.status_code == 200 else None

        def running():
            """Return each replica's count. /metrics would show only the one that answers."""
            found = samples(client, CLUSTER_METRICS, "ray_vllm_num_requests_running")
            time.sleep(0.2)  # a scrape is costly, and the counts are exported once a second
            return [sample.value for sample in found]

        expected = recipes.recorded()["glm4"]["outputs"]
        with ThreadPoolExecutor(12) as pool:
            assert list(pool.map(ids, recipes.PROMPTS * 8)) == expected * 8

        body = {"prompt": "a", "max_new_tokens": 59000, **greedy}
        request = client.build_request("POST", "/generate_stream", json=body)
        streams = [client.send(request, stream=True) for _ in range(16)]
        wait_for(lambda: max(running(), default=0) > 5)  # batched, beyond Ray's default limit
        for response in streams:
            response.close()
        wait_for(lambda: running() == [0, 0])

        # These are found first, so that no stream has the time to finish before the kill.
        family = psutil.Process(child.pid).children(recursive=True)
        replicas = replicas_of(child)
        assert len(replicas) == 2
        body["max_new_tokens"] = 1000
        request = client.build_request("POST", "/generate_stream", json=body)
        streams = [client.send(request, stream=True) for _ in range(8)]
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
    # An exception stops the cluster. If the test killed this process, the cluster would live on.
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.alarm(SCENARIO_SECONDS)
    globals()[sys.argv[1]](*map(Path, sys.argv[2:]))
