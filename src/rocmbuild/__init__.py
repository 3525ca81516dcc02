"""Build vLLM for ROCm, check the result, and keep the wheels."""
