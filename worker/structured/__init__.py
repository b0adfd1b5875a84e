"""Structured output compiles a JSON Schema, regex or grammar into token masks."""
