"""Estimate how much of each GPU's memory a model needs."""

import math

from msgspec import Struct

from rocmbuild.host.resources import GIB
from rocmbuild.models.checkpoints import Checkpoint
from rocmbuild.serving import flags as flag
from rocmbuild.serving.flags import Flags

MOST_SHARE = 0.9
# For activations, graphs and the run time. Both are guesses: a low one, so that the check refuses
# only what can't work, and a high one, so that a smaller share doesn't starve the server.
_LEAST_WORKING = 2 * GIB
_AMPLE_WORKING = 10 * GIB
_USUAL_SEQUENCES = 8


class Need(Struct, frozen=True):
    """A model's memory needs, in bytes on each of `gpus` GPUs."""

    gpus: int
    weights: float
    kv_per_token: float
    length: int
    sequences: int
    fixed_kv: float

    @property
    def kv(self) -> float:
        """The smallest KV cache. vLLM starts only if one sequence of the full length fits."""
        return max(self.fixed_kv, self.kv_per_token * self.length)

    @property
    def least(self) -> float:
        return self.weights + self.kv + _LEAST_WORKING

    def longest(self, budget: float) -> int:
        """Return the longest context that fits in `budget` bytes, as a multiple of 1024, or 0."""
        spare = budget - self.weights - _LEAST_WORKING
        known = self.kv_per_token and not self.fixed_kv
        return max(0, int(spare / self.kv_per_token) // 1024 * 1024) if known else 0

    def share_of(self, memory: int) -> float:
        """Return the fraction of `memory` that holds every sequence at the full length.

        No more is asked for, since vLLM fills all the memory that it is given.
        """
        if not (memory and self.weights and self.kv):
            return MOST_SHARE
        ample = self.weights * 1.1 + self.kv * self.sequences + _AMPLE_WORKING
        return min(MOST_SHARE, math.ceil(ample / memory * 100) / 100)


def need(checkpoint: Checkpoint, flags: Flags) -> Need:
    gpus = math.prod(
        max(1, int(flag.number(flags, f"{kind}-parallel-size"))) for kind in ("tensor", "pipeline")
    )
    halved = flag.text(flags, "kv-cache-dtype").startswith("fp8")
    offloaded = flag.number(flags, "cpu-offload-gb") * GIB
    return Need(
        gpus,
        max(0, checkpoint.weights / gpus - offloaded),
        checkpoint.kv_per_token / gpus / (2 if halved else 1),
        # With auto, vLLM shortens the length until it fits.
        max(0, int(flag.number(flags, "max-model-len") or checkpoint.length)),
        int(flag.number(flags, "max-num-seqs")) or _USUAL_SEQUENCES,
        flag.number(flags, "kv-cache-memory-bytes"),
    )
