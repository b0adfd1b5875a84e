"""Ray Serve's side of `Affinity`."""

from typing import Any

from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica

from server.commands.ray.affinity import Affinity


class ConversationRouter(RequestRouter):  # type: ignore[misc]
    # Ray probes a replica that it has not heard from for ten seconds, as is usual between turns.
    # A busy one misses the default deadline of 0.1 s, and its conversation would go elsewhere.
    queue_len_response_deadline_s = 1.0

    def initialize_state(self, **_: object) -> None:
        self._affinity = Affinity[Any]()

    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        """Ray takes the second list if the first replica is full, or does not answer."""
        if pending_request:
            pending_request.routing_context.should_backoff = True
        replicas = {replica.replica_id: replica for replica in candidate_replicas}
        loads = {name: self.replica_queue_len_cache.get(name) or 0 for name in replicas}
        chosen = self._affinity.choose(_names(pending_request), loads)
        return [[replicas[chosen]], candidate_replicas]

    def on_request_routed(
        self, pending_request: PendingRequest, replica_id: Any, result: object
    ) -> None:
        """The prefix is now on the replica that took the request, which may not be our choice."""
        self._affinity.remember(_names(pending_request), replica_id)


def _names(request: PendingRequest | None) -> list[str]:
    session = request.metadata.session_id if request else None
    return session.split(",") if session else []
