"""This package serves OpenAI's API: chat completions, completions, responses and models."""
