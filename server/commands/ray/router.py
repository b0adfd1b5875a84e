"""This module plugs `PrefixAffinity` into Ray Serve as a request router."""

from collections.abc import Hashable

from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica

from server.commands.ray.affinity import PrefixAffinity


class ConversationRouter(RequestRouter):  # type: ignore[misc]
    """This router sends each turn of a conversation to the replica that served the one before."""

    # Ray probes a replica that it has not heard from for ten seconds, as is usual between turns.
    # A busy one misses the default deadline of 0.1 s, and its conversation would go elsewhere.
    queue_len_response_deadline_s = 1.0

    def initialize_state(self, **_: object) -> None:
        self._affinity = PrefixAffinity[Hashable]()

    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        """Return the preferred replica, and then all of them.

        Ray falls back on the second list if the preferred replica is full, or does not answer.
        """
        if pending_request:
            pending_request.routing_context.should_backoff = True
        replicas_by_id = {}
        loads = {}
        for replica in candidate_replicas:
            replicas_by_id[replica.replica_id] = replica
            loads[replica.replica_id] = self.replica_queue_len_cache.get(replica.replica_id) or 0
        chosen_id = self._affinity.choose(_prefix_hashes(pending_request), loads)
        return [[replicas_by_id[chosen_id]], candidate_replicas]

    def on_request_routed(
        self, pending_request: PendingRequest, replica_id: Hashable, result: object
    ) -> None:
        """Record the replica that really took the request, which may not be the preferred one."""
        self._affinity.remember(_prefix_hashes(pending_request), replica_id)


def _prefix_hashes(request: PendingRequest | None) -> list[str]:
    """Return the hashes that `SessionIdMiddleware` put in the request's session id."""
    if not request or not request.metadata.session_id:
        return []
    session_id: str = request.metadata.session_id
    return session_id.split(",")
