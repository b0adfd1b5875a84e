"""The command and its HTTP routes. Nothing in this package is a public Python interface."""
