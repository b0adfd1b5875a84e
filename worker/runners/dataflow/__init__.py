"""What a model's code depends on, found by following its tensors under a dispatch mode."""
