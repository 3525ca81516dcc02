"""From an environment to a model that answers: plans, launching, smoke tests, benchmarks."""
