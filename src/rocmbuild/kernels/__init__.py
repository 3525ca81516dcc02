"""Which of vLLM's kernels a build compiles, and which it leaves out."""
