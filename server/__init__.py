"""The command and its HTTP routes. Nothing in this package is a public Python interface."""

VERSION = "0.1.0"
