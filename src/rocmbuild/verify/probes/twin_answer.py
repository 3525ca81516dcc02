"""Make a twin (a tiny model), and have vLLM answer each scene's requests on the GPU."""

import json
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import twin_engine
from twin_scenes import QUESTION, Request, Scenes

# Listing every token at each position of a prompt would take most of the time.
_LISTED_FOR_A_PROMPT = 64
Maker = Callable[[dict[str, Any], Path], tuple[Path, Path]]


def _make(twin: dict[str, Any], folder: Path) -> tuple[Path, Path]:
    import twin_model

    twin_model.make(twin, folder)
    return folder, folder


def probe(
    twin: dict[str, Any],
    scenes: list[str],
    device: int,
    flags: dict[str, Any],
    results: str,
    make: Maker = _make,
) -> None:
    """Append a line to the file `results` after each scene, so that a crash loses no other.

    `make` returns the checkpoint for vLLM, and the one with the same weights for transformers.
    """
    twin_engine.use_only(device)
    # Where there is a GPU, transformers would give the reference's CPU tensors to these packages.
    sys.modules.update(dict.fromkeys(("fla", "causal_conv1d")))  # type: ignore[arg-type]
    from twin_reference import Reference

    with tempfile.TemporaryDirectory() as folder:
        checkpoint, plain = make(twin, Path(folder))
        reference = Reference(twin["architecture"], plain)
        engine = twin_engine.start(twin, checkpoint, flags)
        cache = engine.llm_engine.vllm_config.cache_config
        print(f"# The KV cache has {cache.num_gpu_blocks} blocks of {cache.block_size} tokens.")
        script = Scenes(cache.block_size, engine.get_tokenizer().eos_token_id)
        for scene in scenes:
            requests = getattr(script, scene)()
            replies = zip(requests, _send(engine, requests), strict=True)
            line = {
                "replies": [_compare(reference, *pair) for pair in replies],
                "lacks_default_kv_cache": twin_engine.lacks_default_kv_cache(engine),
            }
            with Path(results).open("a") as file:
                print(json.dumps(line), file=file)


def _send(engine: Any, requests: list[Request]) -> Any:
    from vllm import SamplingParams

    if not requests:
        return []
    # Up to vLLM 0.23, one model runner takes -1 for no log-probabilities, and not for all.
    vocabulary = engine.llm_engine.model_config.get_vocab_size()
    sampling = [
        SamplingParams(
            **{"temperature": 0} | one.sampling,
            seed=number,
            max_tokens=one.length + one.ends_itself,
            ignore_eos=not one.ends_itself,
            logprobs=vocabulary,
            prompt_logprobs=None if one.cached else _LISTED_FOR_A_PROMPT,
        )
        for number, one in enumerate(requests)
    ]
    if chats := [_chat(*one.media) for one in requests if one.media]:
        thinking = {"enable_thinking": False}
        return engine.chat(chats, sampling, use_tqdm=False, chat_template_kwargs=thinking)
    prompts = [{"prompt_token_ids": one.prompt} for one in requests]
    return engine.generate(prompts, sampling, use_tqdm=False)


def _chat(kind: str, url: str) -> list[dict[str, object]]:
    media = {"type": f"{kind}_url", f"{kind}_url": {"url": url}}
    return [{"role": "user", "content": [media, {"type": "text", "text": QUESTION}]}]


def _compare(reference: Any, request: Request, reply: Any) -> dict[str, object]:
    (answer,) = reply.outputs
    rows = [*(reply.prompt_logprobs or [])[1:], *answer.logprobs]
    listed = [{token: one.logprob for token, one in row.items()} for row in rows]
    inputs = (
        reference.chat(QUESTION, *request.media)
        if request.media
        else reference.tokens(request.prompt)
    )
    compared: dict[str, object] = reference.compare(
        inputs, list(reply.prompt_token_ids), list(answer.token_ids), listed
    )
    return compared | {
        "request": request.name,
        "sampling": request.sampling,
        "length": request.length,
        "text": answer.text,
        "cached": reply.num_cached_tokens or 0,
        "expected_cached": request.cached,
    }
