"""This script runs Ray's own routing loop over replicas that are slow to answer its probes.

test_ray.py runs this in a network namespace. It is a module of its own, so that it needs no torch.
"""

import asyncio
from unittest.mock import Mock

from ray.serve._private.common import DeploymentHandleSource, DeploymentID, ReplicaID
from ray.serve.request_router import PendingRequest

from server.commands.ray.router import ConversationRouter

DEPLOYMENT = DeploymentID("tokenwell")


class Replica:
    max_ongoing_requests = 9
    delay = 0  # A probe would take this many seconds.

    def __init__(self, name):
        self.replica_id = ReplicaID(name, DEPLOYMENT)

    async def get_queue_len(self, deadline_s):
        if self.delay > deadline_s:
            raise TimeoutError
        return 0


async def converse():
    first = Replica("first")
    second = Replica("second")
    router = ConversationRouter(DEPLOYMENT, DeploymentHandleSource.UNKNOWN)
    router.initialize_state()
    router.update_replicas([first, second])

    async def route(session):
        request = PendingRequest([], {}, Mock(session_id=session, internal_request_id=session))
        replica = await router._choose_replica_for_request(request)
        router.on_request_routed(request, replica.replica_id, None)
        return replica

    assert await route("turn1") is first
    first.delay = 0.5
    assert await route("turn2,turn1") is first
    first.delay = 60
    assert await route("turn3,turn2,turn1") is second
    first.delay = 0
    assert await route("turn4,turn3,turn2,turn1") is second


if __name__ == "__main__":
    asyncio.run(converse())
