"""The choice of torch, and of the vendor's packages that come with it."""

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from rocmbuild import files
from rocmbuild.errors import FetchError
from rocmbuild.packages.torch import Closure, TorchWanted, choose_torch, is_vendors


def add_pair(indexes, torch, needs=None):
    indexes.add("vendor", "torch", torch)
    vision = torch.replace("2.11", "0.26").replace("2.12", "0.27")
    indexes.add("vendor", "torchvision", vision, f"torch=={needs or torch}")


def chosen(indexes, which, index="vendor", release_index=None):
    wanted = TorchWanted(which, "7.1", "2.11", "0.26", indexes.url(index), release_index)
    return str(choose_torch(wanted, indexes.fetcher, indexes.python).torch)


def closure_of(indexes, anchor, *requirements):
    closure = Closure(indexes.vendor, indexes.fetcher, indexes.python, Version(anchor))
    for text in requirements:
        closure.add(Requirement(text))
    return closure


def versions(closure):
    return {name: taken.pin.version for name, taken in closure.taken.items()}


def test_the_newest_torch_of_the_series_the_rocm_and_the_kind_is_chosen(indexes):
    night = "2.11.0.dev20260205+rocm7.1"
    for torch in ("2.11.0+rocm7.1", "2.11.1+rocm7.1", "2.11.2+rocm7.13", "2.12.0+rocm7.1", night):
        add_pair(indexes, torch)
    found = [chosen(indexes, which) for which in ("release", "nightly", "2.11.0")]
    assert found == ["2.11.1+rocm7.1", night, "2.11.0+rocm7.1"]
    with pytest.raises(FetchError, match=r"no torch 2\.11\.2 for ROCm 7\.1 "):
        chosen(indexes, "2.11.2")


def test_a_night_counts_only_with_a_torchvision_that_was_built_for_it(indexes):
    whole, mismatched, alone = (f"2.11.0.dev2026020{day}+rocm7.1" for day in (4, 5, 6))
    add_pair(indexes, whole)
    add_pair(indexes, mismatched, needs=whole)
    indexes.add("vendor", "torch", alone)
    assert chosen(indexes, "nightly") == whole


def test_the_release_stands_in_for_deleted_nightlies_with_a_warning(indexes):
    add_pair(indexes, "2.11.0+rocm7.1")
    with pytest.raises(FetchError, match="shows no packages at all"):
        chosen(indexes, "nightly", "gone")
    assert chosen(indexes, "nightly", "gone", indexes.url("vendor")) == "2.11.0+rocm7.1"
    assert [note.warning for note in indexes.notes if "no torch 2.11 nightly" in note.text] == [
        True
    ]


def test_the_vendors_packages_are_followed_within_torchs_night_and_all_get_a_hash(indexes):
    torch = "2.11.0+rocm7.13.0a20260425"
    indexes.add("vendor", "torch", torch, "rocm", "numpy")
    indexes.add("vendor", "numpy", "1")
    wheel = indexes.add("vendor", "rocm", "7.13.0a20260425", "rocm-sdk-core")
    for later in ("7.13.0a20260426", "7.14.0"):
        indexes.add("vendor", "rocm", later)
    indexes.add("vendor", "rocm-sdk-core", "7.13.0a20260424")
    with pytest.raises(FetchError, match="has no rocm-sdk-core"):
        closure_of(indexes, torch, "torch")
    indexes.add("vendor", "rocm-sdk-core", night := "7.13.0a20260425")
    closure = closure_of(indexes, torch, "torch")
    assert versions(closure) == {"torch": torch, "rocm": night, "rocm-sdk-core": night}
    assert closure.taken["rocm"].pin.sha256 == files.sha256(wheel)


def test_a_triton_that_the_index_lacks_is_left_to_be_built(indexes):
    indexes.add("vendor", "torch", "2.11.0", "triton-rocm==3.6.0")
    closure = closure_of(indexes, "2.11.0", "torch")
    assert (list(closure.taken), str(closure.triton)) == (["torch"], "triton-rocm==3.6.0")


def test_a_device_extra_brings_its_package_and_a_missing_one_is_an_error(indexes):
    indexes.add("vendor", "torch", "1")
    indexes.add("vendor", "torch", "2", 'amd-torch-a; extra == "device-a"', extras=["device-a"])
    indexes.add("vendor", "amd-torch-a", "2")
    assert versions(closure_of(indexes, "1", "torch[device-a]==1")) == {"torch": "1"}
    assert versions(closure_of(indexes, "2", "torch")) == {"torch": "2"}
    assert "amd-torch-a" in closure_of(indexes, "2", "torch", "torch[device-a]").taken
    with pytest.raises(FetchError, match="has no device-b"):
        closure_of(indexes, "2", "torch[device-b]")


def test_a_vendors_name_is_known_in_any_spelling():
    assert all(map(is_vendors, ("Torch", "triton_rocm", "ROCm.SDK.libraries-gfx1151")))
    assert not any(map(is_vendors, ("rocm_bootstrap", "torchao", "tritonclient")))
