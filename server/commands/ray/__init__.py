"""`tokenwell ray` serves several replicas on Ray Serve, and keeps each conversation on one of them.

A replica that served a conversation's earlier turns has their prefix in its cache. In Ray's proxy,
`sessions.py` hashes the prefixes of each request. `router.py` passes those hashes to
`affinity.py`, which chooses the replica.
"""
