"""Record which of the model-specific kernels a vLLM wheel was built with."""

from pathlib import Path

from msgspec import Struct

from rocmbuild import stored

FORMAT = 1
# A file in the dist-info folder of our vLLM wheels. A wheel that suits every model has none.
FILE_IN_WHEEL = "rocmbuild-kernels.json"
# The error of a left-out op holds these words.
LEFT_OUT = "left out of this build by --only-for"


class Shape(Struct, frozen=True, order=True):
    """The attention shape for which one of gfx1151's own attention kernels is compiled."""

    head_size: int
    query_heads: int
    kv_heads: int
    large_pages: bool
    """vLLM gives a model with linear attention pages of hundreds of tokens, and others of 16."""

    def __str__(self) -> str:
        return f"{self.query_heads} query heads and {self.kv_heads} KV heads of {self.head_size}"


class Model(Struct, frozen=True):
    """The properties of a model that decide which kernels it needs."""

    name: str
    architectures: tuple[str, ...]
    traits: tuple[str, ...]
    """build/catalogue/families.toml describes these."""
    shapes: tuple[Shape, ...]


class Kernels(Struct, frozen=True):
    only_for: tuple[Model, ...] = ()
    shapes: tuple[Shape, ...] = ()
    missing_shapes: tuple[Shape, ...] = ()
    """The shapes that vLLM has kernels for, and that this wheel lacks."""
    format: int = FORMAT


def architectures(models: tuple[Model, ...]) -> tuple[str, ...]:
    return tuple(sorted({model.architectures[0] for model in models}))


def installed(info: Path) -> Kernels:
    """Return the record in the dist-info folder `info`. RECORD's check finds a damaged one."""
    return stored.recall(info / FILE_IN_WHEEL, Kernels, FORMAT) or Kernels()
