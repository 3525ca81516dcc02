"""Check whether the host can build a stack, and whether it can serve the result."""
