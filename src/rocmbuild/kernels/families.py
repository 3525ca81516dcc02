"""The families of kernels, and which of them a model can use."""

import functools
import re
from collections.abc import Mapping, Sequence

import msgspec
from msgspec import Struct

from rocmbuild.models.checkpoints import Checkpoint
from rocmbuild.shipped import catalogue
from rocmbuild.wheels.kernels import Model, Shape

_PARALLEL = ("tensor-parallel-size", "pipeline-parallel-size", "data-parallel-size")
FLAGS = ("quantization", "kv-cache-dtype", *_PARALLEL)
"""vLLM's flags that change which kernels a model uses."""


class Family(Struct, frozen=True, rename="kebab", forbid_unknown_fields=True):
    kernels: str
    sources: tuple[str, ...]
    needed_for: tuple[str, ...]

    def holds(self, path: str) -> bool:
        return any(re.search(rf"/({pattern})\.(cu|hip)$", path) for pattern in self.sources)


class _Catalogue(Struct, frozen=True, forbid_unknown_fields=True):
    architectures: dict[str, tuple[str, ...]]
    family: tuple[Family, ...]


@functools.cache
def _catalogue() -> _Catalogue:
    return msgspec.convert(catalogue("families"), _Catalogue)


def describe(name: str, checkpoint: Checkpoint, flags: Mapping[str, str]) -> Model:
    """Return the traits and attention shapes of a model that is served with vLLM's `flags`."""
    known = _catalogue().architectures
    traits = {t for one in checkpoint.architectures for t in known.get(one, known["other"])}
    for method in filter(None, (checkpoint.quantization, flags.get("quantization"))):
        traits |= {"integer-weights"} if method != "fp8" else set()
        traits |= {"8-bit"} if not re.search("gptq|awq", method) else set()
    cache = flags.get("kv-cache-dtype") or "auto"
    if cache not in ("auto", "float16", "bfloat16"):
        traits.add("octave" if cache.startswith("octave") else "8-bit")
    if any(flags.get(flag) not in (None, "", "1") for flag in _PARALLEL):
        traits.add("several-gpus")
    pages = {"small-pages": False, "linear-attention": True}
    shapes = (Shape(*heads, pages[t]) for heads in checkpoint.heads for t in traits & pages.keys())
    return Model(name, checkpoint.architectures, tuple(sorted(traits)), tuple(sorted(shapes)))


def unused_by(models: Sequence[Model]) -> list[Family]:
    traits = {trait for model in models for trait in model.traits}
    return [family for family in _catalogue().family if traits.isdisjoint(family.needed_for)]
