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


def attend(query: Any, key: Any, value: Any, *, causal: bool) -> Any:
    """Return attention's result for tensors of tokens by heads by head size.

    With `causal`, the queries are the last tokens of the sequence.
    """
    key, value = (t.repeat_interleave(query.shape[1] // t.shape[1], dim=1) for t in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key) * query.shape[2] ** -0.5
    if causal:
        later = torch.ones(len(query), len(key), dtype=torch.bool).triu(len(key) - len(query) + 1)
        scores = scores.masked_fill(later, -torch.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), value)
