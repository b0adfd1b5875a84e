"""This package reads llama.cpp's GGUF files: their config, their tokenizer and their weights."""
