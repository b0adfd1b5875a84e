"""From a hub id or folder to a model and tokenizer in memory."""
