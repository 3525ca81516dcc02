"""Scripts that a build's own Python runs. They can import torch and vLLM, but not rocmbuild."""
