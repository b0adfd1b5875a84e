"""This package reads LoRA adapters, and applies a different one to each row of a batch."""
