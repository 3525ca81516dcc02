"""Models: their recipes, what their files say, and which kernels they can use."""
