"""Ray Serve's side of `Affinity`."""

from typing import Any

from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica

from server.commands.ray.affinity import Affinity


class ConversationRouter(RequestRouter):  # type: ignore[misc]
    def initialize_state(self, **_: object) -> None:
        self._affinity = Affinity[Any]()

    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        """Ray takes the second list if the first replica is full, or does not answer."""
        session = pending_request.metadata.session_id if pending_request else ""
        if pending_request:
            pending_request.routing_context.should_backoff = True
        replicas = {replica.replica_id: replica for replica in candidate_replicas}
        loads = {name: self.replica_queue_len_cache.get(name) or 0 for name in replicas}
        chosen = self._affinity.choose(session.split(",") if session else [], loads)
        return [[replicas[chosen]], candidate_replicas]
