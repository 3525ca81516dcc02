"""Stock vLLM's build against ours. scripts/benchmark runs it inside the rehearsal's root."""
