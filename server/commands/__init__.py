"""This package has one module for each command of `tokenwell`."""
