"""One lean decoder, put together from parts, over the loaded model's own weights."""
