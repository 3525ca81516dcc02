"""Tests of the kernels that choose a token, with Qwen3.5's vocabulary."""

import inspect
from typing import Any

import torch
from gpu_inputs import Cases, integers
from vllm.v1.sample.ops import topk_topp_sampler

_VOCABULARY = 248320


def top_k_top_p() -> Cases:
    """vLLM 0.22 has a kernel of its own from eight requests on."""
    logits = torch.randn(8, _VOCABULARY)
    # Forty tokens stand out, at any place, and each is clearly less likely than the one before.
    best = torch.stack([torch.randperm(_VOCABULARY)[:40] for _ in logits])
    logits.scatter_(1, best, (30 - torch.arange(40) / 4).expand(8, -1))
    k = torch.tensor([1, 5, 20, 33, 20, 20, _VOCABULARY, _VOCABULARY])
    p = torch.tensor([1, 1, 1, 1, 0.8, 0.5, 0.9, 0.1])
    kept = (
        topk_topp_sampler.apply_top_k_top_p(logits.cuda(), integers(k), p.cuda()).cpu().isfinite()
    )
    chances = logits.gather(1, best).masked_fill(torch.arange(40) >= k[:, None], -torch.inf)
    chances = chances.double().softmax(-1)
    expected = (chances.cumsum(-1) - chances < p[:, None]) & (chances > 0)
    yield "the tokens that are kept", kept.gather(1, best), expected
    yield "the number of other tokens", kept.sum(-1) - expected.sum(-1), torch.zeros(8)


def log_probabilities() -> Cases:
    from vllm.v1.worker.gpu.sample.logprob import compute_token_logprobs

    logits, tokens = torch.randn(2, _VOCABULARY) * 2, torch.randint(_VOCABULARY, (2, 6))
    logits[0, -1] = 13  # A third of the probability lies in the last, partial block.
    got = compute_token_logprobs(logits.cuda(), tokens.cuda())
    yield (
        "less the logits",
        got.cpu() - logits.gather(1, tokens) + logits.logsumexp(-1, True),
        0 * tokens,
    )


def random_choice() -> Cases:
    """The choice of the likeliest token, and of each token with its own probability."""
    logits, best = torch.randn(3, _VOCABULARY), torch.tensor([5, 131077, _VOCABULARY - 1])
    logits[range(3), best] = 9
    yield "at temperature 0", _choose(logits, 0) - best, torch.zeros(3)

    draws, chances = 2048, torch.tensor([0.5, 0.3, 0.15, 0.05])
    logits = torch.full((draws, 64), -torch.inf)
    logits[:, :4] = chances.log() / 2
    drawn = {"newer": _choose(logits, 0.5)}
    if hasattr(topk_topp_sampler, "random_sample"):  # From vLLM 0.34 there is only one runner.
        drawn["older"] = topk_topp_sampler.random_sample((logits * 2).softmax(-1).cuda(), {}).cpu()
    for runner, tokens in drawn.items():
        shares = tokens.bincount(minlength=64)[:4] / draws
        # Scaled so that the tolerance is five standard deviations of the largest share.
        yield f"shares in the {runner} model runner", (shares - chances) * 0.36, torch.zeros(4)


def _choose(logits: Any, temperature: float) -> Any:
    """Return a token for each row, as the steps of one request."""
    from vllm.v1.worker.gpu.sample.gumbel import gumbel_sample

    drafts = "is_drafting" in inspect.signature(gumbel_sample).parameters  # From vLLM 0.29.
    return gumbel_sample(
        logits.cuda(),
        integers([0] * len(logits)),
        torch.tensor([temperature], dtype=torch.float32).cuda(),
        torch.tensor([7]).cuda(),
        torch.arange(len(logits)).cuda(),
        apply_temperature=True,
        **{"is_drafting": False} if drafts else {},
    ).cpu()
