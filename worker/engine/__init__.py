"""The engine schedules sequences, has a runner compute them, and emits their tokens."""
