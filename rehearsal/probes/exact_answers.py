"""Let a checkpoint answer with one attention back end, and return every digit of the answers."""

from typing import Any

from twin_engine import register, stop_tuning

# One long prompt alone and then a batch, since each takes other kernels.
_PROMPT_LENGTHS = ([40], [3, 18, 21])


def probe(folder: str, architecture: str, backend: str) -> dict[str, Any]:
    try:
        return _answer(folder, architecture, backend)
    except ValueError as error:
        if not (reason := str(error).partition("not valid for this configuration. Reason: ")[2]):
            raise
        return {"steps": [], "own_attention_launches": 0, "refusal": reason}


def _answer(folder: str, architecture: str, backend: str) -> dict[str, Any]:
    from vllm import LLM, SamplingParams

    stop_tuning()
    register(architecture)
    launches = _count_own_attention() if backend == "ROCM_RDNA_ATTN" else []
    engine = LLM(
        folder,
        attention_backend=backend,
        language_model_only=True,
        # This is Qwen3.5's default. With MiniCPM-V's, no page size of vLLM's kernels fits.
        mamba_ssm_cache_dtype="float32",
        enforce_eager=True,
        enable_prefix_caching=False,
        max_model_len=64,
        max_num_seqs=3,
        max_num_batched_tokens=64,
        kv_cache_memory_bytes=128 << 20,
        gpu_memory_utilization=0.01,
    )
    launches.clear()
    sampling = SamplingParams(temperature=0, max_tokens=3, logprobs=5, ignore_eos=True)
    steps = []
    for lengths in _PROMPT_LENGTHS:
        prompts = [{"prompt_token_ids": list(range(n, 2 * n))} for n in lengths]
        for reply in engine.generate(prompts, sampling, use_tqdm=False):
            steps += [
                {n: one.logprob for n, one in top.items()} for top in reply.outputs[0].logprobs
            ]
    return {"steps": steps, "own_attention_launches": len(launches)}


def _count_own_attention() -> list[None]:
    """That back end falls back to Triton without an error, which would prove nothing."""
    from vllm.v1.attention.ops import rocm_rdna_hip

    launches: list[None] = []

    def count(kind: type, name: str) -> None:
        launch = getattr(kind, name)

        def counted(*arguments: Any, **named: Any) -> Any:
            launches.append(None)
            return launch(*arguments, **named)

        setattr(kind, name, counted)

    count(rocm_rdna_hip._Builtin, "decode_attn")
    count(rocm_rdna_hip._BuiltinPrefill, "prefill_attn")
    return launches
