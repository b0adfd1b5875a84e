"""One lean decoder for the Llama-shaped families, over the loaded model's own weights."""
