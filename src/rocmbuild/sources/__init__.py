"""Source code: the kinds of vLLM source, what a source says about itself, git and patches."""
