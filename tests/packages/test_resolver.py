"""The rules by which the public packages are resolved, with the real uv."""

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from rocmbuild.errors import FetchError
from rocmbuild.packages.resolver import Resolver, resolve_extras
from rocmbuild.packages.torch import Closure
from rocmbuild.packages.uv import Unresolvable


@pytest.fixture
def resolver(indexes):
    """Return a function that makes a resolver. The public index has newer vendor packages."""
    for name in ("torch", "torchaudio"):
        indexes.add("vendor", name, "2.11.0")
        indexes.add("public", name, "99")

    def make(**options):
        closure = Closure(indexes.vendor, indexes.fetcher, indexes.python, Version("2.11.0"))
        closure.add(Requirement("torch"))
        return Resolver(closure, None, **options)

    return make


def versions(pins):
    return {pin.name: pin.version for pin in pins}


def test_a_vendor_package_that_a_public_one_needs_comes_from_the_vendor(indexes, resolver):
    indexes.add("public", "app", "1", "torch", "torchaudio")
    found = resolver().resolve(["app"])
    assert versions(found) == {"app": "1", "torch": "2.11.0", "torchaudio": "2.11.0"}
    assert [pin.vendor for pin in found] == [False, True, True]
    assert all(len(pin.sha256) == 64 for pin in found)


def test_cudas_packages_are_refused_unless_they_are_left_out(indexes, resolver):
    indexes.add("public", "app", "1", "nvidia-cublas", "nvidia-ml-py")
    for name in ("nvidia-cublas", "nvidia-ml-py"):
        indexes.add("public", name, "1")
    with pytest.raises(FetchError, match=r"CUDA's: nvidia-cublas\.$"):
        resolver().resolve(["app"])
    found = resolver(without=["nvidia-cublas"]).resolve(["app"])
    assert list(versions(found)) == ["app", "nvidia-ml-py", "torch"]


def test_an_earlier_version_is_kept_while_the_requirements_allow_it(indexes, resolver):
    indexes.add("public", "app", "1")
    earlier = resolver().resolve(["app"])
    indexes.add("public", "app", "2")
    assert versions(resolver(prefer=earlier).resolve(["app"]))["app"] == "1"
    assert versions(resolver(prefer=earlier).resolve(["app>1"]))["app"] == "2"


def test_only_an_optional_extra_that_the_index_lacks_is_left_out(indexes, resolver):
    needs = 'absent; extra == "cloud"', 'codec; extra == "audio"'
    indexes.add("public", "app", "1", *needs, extras=["cloud", "audio"])
    indexes.add("public", "codec", "1")
    found, lacking = resolver().resolve_available(["app[cloud,audio]"], (), ())
    assert (list(versions(found)), lacking) == (["app", "codec", "torch"], ["app[cloud]"])
    with pytest.raises(Unresolvable) as raised:
        resolver().resolve_available(["app[cloud,audio]"], (), ["app[cloud]"])
    assert "--without absent" in raised.value.fix
    indexes.add("public", "codec", "2")
    indexes.add("public", "app", "2", 'codec==1; extra == "audio"', extras=["audio"])
    with pytest.raises(Unresolvable):  # A conflict is no reason to leave an extra out.
        resolver().resolve_available(["app[audio]==2", "codec==2"], (), ())


def test_extras_of_an_install_change_none_of_its_packages_and_add_none_of_the_vendors(
    indexes, resolver
):
    def extras(*requirements):
        return versions(resolve_extras(indexes.fetcher, indexes.python, have, requirements))

    indexes.add("public", "base", "1")
    have = resolver().resolve(["base"])
    indexes.add("public", "base", "2")
    indexes.add("public", "plugin", "1", "base", "torch")
    indexes.add("public", "plugin", "2", "base>=2")
    assert extras("plugin") == {"plugin": "1"}
    with pytest.raises(FetchError, match="needs torchaudio"):
        extras("torchaudio")
