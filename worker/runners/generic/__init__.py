"""The generic runner serves any causal model through its own Hugging Face forward."""
