"""Taint analysis finds what a model's code depends on, by following its tensors.

A numerical test only samples inputs, so it misses whatever a rare token id or a rare value
triggers. This analysis sees the operation that would trigger it, whether or not it does.

- taint.py has the tracker, a dispatch mode that labels each tensor with its origin.
- findings.py has the labels, and what the tracker reports.
- operations.py classifies torch's operations.
- comparisons.py extracts the numbers that an operation compares, to find length thresholds.
- idealization.py removes numerical habits of old code that are not part of a model's structure.
- call_site.py finds the line of the model's code that is running.
"""
