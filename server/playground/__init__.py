"""This package holds the chat page at `/`, and the API page at `/docs`."""
