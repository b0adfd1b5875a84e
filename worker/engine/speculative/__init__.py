"""Speculative decoding proposes draft tokens, which the served model then verifies."""
