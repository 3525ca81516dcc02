"""Resolve vLLM's own published ROCm wheel, with torch and the other packages on its index."""

from packaging.requirements import Requirement
from packaging.version import Version

from rocmbuild.errors import FetchError, UsageError
from rocmbuild.packages import vendor
from rocmbuild.packages.fetcher import Supply
from rocmbuild.packages.pins import Pin
from rocmbuild.packages.resolver import Resolver
from rocmbuild.packages.uv import Python
from rocmbuild.packages.vendor import Closure
from rocmbuild.stacks.catalogue import Catalogue
from rocmbuild.stacks.releases import Release

# What vLLM builds for that index itself, besides the vendor's usual packages.
_ITS_OWN = ("vllm", "flash-attn", "amd-aiter", "aiter", "triton-kernels")


def resolve(
    supply: Supply, python: Python, release: Release, catalogue: Catalogue, more: tuple[str, ...]
) -> list[Pin]:
    index = supply.index(release.official_index or "")
    if not index.url:
        raise UsageError(
            f"The catalogue doesn't know where vLLM {release.version}'s ROCm wheel is.",
            "Pass that index with --torch-index, or build with rocmbuild all.",
        )
    wanted = Version(release.version)
    builds = [v for v in index.releases("vllm", python.version) if v.public == wanted.public]
    if not (for_rocm := [v for v in builds if (v.local or "").startswith("rocm")]):
        raise FetchError(
            f"{index.url} has no vLLM {wanted} for ROCm, Python {python.version} and this glibc.",
            "vLLM publishes for Python 3.12 and glibc 2.35 or later. Or use rocmbuild all.",
        )
    closure = Closure(
        index,
        supply,
        python,
        for_rocm[-1],
        lambda name: vendor.is_vendors(name) or name in _ITS_OWN,
    )
    closure.add(Requirement(f"vllm=={for_rocm[-1]}"))
    for name in ("torch", "torchvision", "amdsmi"):  # vLLM needs these even if it doesn't say so.
        closure.add(Requirement(name))
    resolver = Resolver(closure, release.exclude_newer, ours=vendor.TRITONS)
    limits = (catalogue.pins.transformers, release.transformers_limit(more))
    found = resolver.resolve([f"transformers{limit}" for limit in limits], more)
    for pin in found:
        if pin.name in vendor.TRITONS and "triton" not in closure.taken:
            return [
                *found,
                Pin.of_wheel(vendor.triton_alias(supply.uv.scratch, pin.name, pin.version)),
            ]
    return found
