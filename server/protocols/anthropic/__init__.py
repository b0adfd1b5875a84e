"""This package serves Anthropic's Messages API."""
