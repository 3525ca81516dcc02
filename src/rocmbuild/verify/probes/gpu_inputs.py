"""Helpers that the tests of the `gpu` check share."""

from collections.abc import Iterator
from typing import Any

import torch

Cases = Iterator[tuple[object, Any, Any]]
HALVES = (torch.float16, torch.bfloat16)


def random(dtype: Any, *shape: int, scale: float = 1) -> tuple[Any, Any]:
    """Return the same random numbers twice: on the GPU as `dtype`, and on the CPU as float32."""
    values = (torch.randn(*shape) * scale).to(dtype)
    return values.cuda(), values.to(torch.float32, copy=True)


def integers(values: Any) -> Any:
    return torch.as_tensor(values, dtype=torch.int32).cuda()


def attend(
    query: Any, key: Any, value: Any, *, causal: bool, window: int = 0, sinks: Any = None
) -> Any:
    """Return attention's result for tensors of tokens by heads by head size.

    With `causal`, the queries are the last tokens of the sequence, and each sees at most `window`
    keys. `sinks` has for each head the score of one more key, which has no value.
    """
    key, value = (t.repeat_interleave(query.shape[1] // t.shape[1], dim=1) for t in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key) * query.shape[2] ** -0.5
    if causal:
        age = torch.arange(len(key))[-len(query) :, None] - torch.arange(len(key))
        scores = scores.masked_fill((age < 0) | (age >= (window or len(key))), -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(query), 1)], dim=-1)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., : len(key)], value)
