"""The free disk space that the steps of a build need."""

from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from rocmbuild import shipped
from rocmbuild.errors import UsageError
from rocmbuild.host.resources import GIB
from rocmbuild.settings import Settings

_Gib = Annotated[float, Meta(ge=0, le=1_000_000)]


class DiskNeeds(Struct, frozen=True, rename="kebab", forbid_unknown_fields=True):
    """The sizes of build/catalogue/disk.toml, in bytes."""

    source: int
    resolve: int
    unpack_sdk: int
    build_triton: int
    compile: int
    compile_with_debug: int
    install: int
    wheelhouse: int
    bundled_wheelhouse: int


def disk_needs(settings: Settings) -> DiskNeeds:
    """Return the catalogue's sizes, with those of the user's [disk-gib] table in their place."""
    built_in = shipped.catalogue("disk")
    try:
        sizes = msgspec.convert({**built_in, **settings.disk_gib}, dict[str, _Gib])
        return msgspec.convert({step: int(gib * GIB) for step, gib in sizes.items()}, DiskNeeds)
    except msgspec.ValidationError as error:
        raise UsageError(
            f"The [disk-gib] table in the settings file is wrong: {error}.",
            f"Give a number of GiB for any of these: {', '.join(built_in)}.",
        ) from None
