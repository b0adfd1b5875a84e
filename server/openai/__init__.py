"""The shapes of OpenAI's API, and reading tool calls out of a reply."""
