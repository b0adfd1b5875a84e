"""This package holds the benchmarks. docs/performance.md has their commands and results."""
