"""The engine thread: what runs in each step, and the tokens that come of it."""
