"""Serve a model from an environment: plans, launching, smoke tests and benchmarks."""
