"""Add packages to a finished build, whose own pins all stay as they are."""

from collections.abc import Sequence

from rocmbuild.errors import FetchError
from rocmbuild.packages import pins, vendor
from rocmbuild.packages.fetcher import Supply
from rocmbuild.packages.pins import Pin
from rocmbuild.packages.resolver import hashed, refuse_cuda
from rocmbuild.packages.uv import Python
from rocmbuild.wheels import write


def resolve(
    supply: Supply, python: Python, have: Sequence[Pin], requirements: Sequence[str]
) -> list[Pin]:
    """Return the packages that `requirements` need besides those in `have`."""
    scratch, names = supply.uv.scratch, {pin.name for pin in have}

    def empty(name: str, version: str) -> str:
        # An empty wheel replaces a vendor package, so that uv never asks the public index for it.
        return write.make(scratch / "empty", name, version).as_uri()

    def held(pin: Pin) -> str:
        if pin.vendor:
            return f"{pin.name} @ {empty(pin.name, pin.version)}"
        (pin,) = supply.installable([pin], python)
        return f"{pin.name} @ {pin.path.as_uri() if pin.path else pin.url}"

    absent = sorted(set(vendor.KNOWN_NAMES) - names)
    (scratch / "held.txt").write_text("".join(f"{held(pin)}\n" for pin in have))
    (scratch / "absent.txt").write_text("".join(f"{n} @ {empty(n, '0')}\n" for n in absent))
    options = ["--constraints", scratch / "held.txt", "--overrides", scratch / "absent.txt"]
    lock = supply.uv.resolve(python, map(supply.checked, requirements), list(map(str, options)))
    found = pins.from_pylock(lock, python.version, ignore=names)
    refuse_cuda(found)
    if vendors := [pin.name for pin in found if vendor.is_vendors(pin.name)]:
        raise FetchError(
            f"--with needs {', '.join(vendors)}, which only the vendor's index may give.",
            "Give the same --with to rocmbuild all, and install that build.",
        )
    return [hashed(pin, supply) for pin in found]
