"""This package infers, parses and enforces a model's tool-call and reasoning format."""
