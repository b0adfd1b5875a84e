"""A runner computes a step. This package has two, and the checks that select one."""
