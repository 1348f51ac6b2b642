"""Benchmarks beside other libraries. Run `python -m benchmarks --help` in a checkout."""
