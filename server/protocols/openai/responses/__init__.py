"""This package serves /v1/responses, OpenAI's Responses API, without stored state."""
