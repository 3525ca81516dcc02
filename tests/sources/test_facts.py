"""What is read from a vLLM source, and the stack that follows from it."""

import itertools
from datetime import date

import pytest

from rocmbuild import files
from rocmbuild.errors import UsageError
from rocmbuild.host.view import HostView
from rocmbuild.kernels import omissions
from rocmbuild.settings import Settings
from rocmbuild.sources import patches, requirements
from rocmbuild.stacks import catalogue, layouts
from rocmbuild.stacks.catalogue import Facts
from rocmbuild.stacks.choice import choose
from rocmbuild.wheels import metadata

KNOWN = catalogue.load_catalogue(Settings())
IMAGE, LIST = "docker/Dockerfile.rocm_base", "requirements/build/rocm.txt"
CUDAS = {"pyproject.toml": '[build-system]\nrequires = ["torch == 2.15.0"]\n'}


def read(texts):
    return requirements.read_facts(
        lambda name: (CUDAS | texts).get(name, ""), "1.0", date(2026, 12, 30)
    )


@pytest.mark.parametrize(
    ("image", "listed", "expected"),
    [
        ('ARG PYTORCH_BRANCH="ab" # release/2.10 as of 3/17', "torch==2.11.0", ("2.11", "0.26")),
        ('ARG PYTORCH_BRANCH="ab" # release/2.12 as of 8/2', "torch==2.11.0", ("2.12", "0.27")),
        (
            'ARG PYTORCH_VISION_BRANCH="v0.24.1"',
            "torch==2.11.0\ntorchvision==0.26",
            ("2.11", "0.26"),
        ),
        ("ARG TORCH_VERSION=2.15.0+rocm\nARG TORCHVISION_VERSION=0.29.2", "", ("2.15", "0.29")),
    ],
)
def test_torch_is_the_newer_of_rocms_two_files_and_never_cudas(image, listed, expected):
    found = read({IMAGE: image, LIST: listed})
    assert (found.torch, found.torchvision, found.exclude_newer) == (*expected, "2027-01-02")


def test_a_source_that_names_no_torch_is_refused():
    with pytest.raises(UsageError, match="doesn't say which torch"):
        read({"pyproject.toml": ""})


def test_modules_are_those_that_setup_py_declares_on_rocm():
    setup = """
if _is_cuda() or _is_hip():
    ext_modules.append(CMakeExtension(name="vllm.both"))
    ext_modules.append(CMakeExtension(name="vllm.only_python", optional=True))
if not _is_xpu():
    ext_modules.append(CMakeExtension(name="vllm.host"))
if _is_cuda():
    ext_modules.append(CMakeExtension(name="vllm.cudas"))
elif _is_hip() and _is_new():
    ext_modules.append(CMakeExtension(name="vllm.unknown"))
else:
    ext_modules.append(CMakeExtension(name="vllm.some_gpus", optional=True))
"""
    cmake = "define_extension_target(\n host\n LANGUAGE CXX\n)"
    cmake += "define_extension_target(some_gpus LANGUAGE HIP )"
    found = read({"setup.py": setup, "CMakeLists.txt": cmake})
    assert (found.hip_modules, found.host_modules) == (("both",), ("host",))
    assert found.optional_modules == ("some_gpus",)


def test_a_wheel_of_an_unknown_version_needs_all_three_families_of_kernels():
    assert metadata.of_any_version(["_rocm_C"]).hip == (
        "_C_stable_libtorch",
        "_moe_C_stable_libtorch",
        "_rocm_C",
    )
    assert metadata.of_any_version(["_C", "_moe_C"]).hip == ("_C", "_moe_C", "_rocm_C")


def host(tmp_path, *installed):
    for version in installed:
        files.write(tmp_path / f"opt/rocm/core-{version}/.info/version", f"{version}.0\n")
    return HostView(tmp_path)


def test_auto_always_gives_a_stack_that_has_the_torch_and_is_not_known_to_fail(tmp_path):
    targets = (("gfx1151",), ("gfx1150",), ("gfx1150", "gfx1151"))
    for row, archs in itertools.product(KNOWN.releases.values(), targets):
        stack = choose(Settings(arch=archs), KNOWN, host(tmp_path), row).stack
        assert (
            row.torch in stack.torch
            and stack.covers(archs)
            and not stack.failure(archs, row.version)
        )


def test_an_installed_sdk_release_does_not_change_the_default_and_the_newest_is_found(tmp_path):
    view = host(tmp_path, "7.14", "10.0")
    assert [rocm.version for rocm in layouts.installed(view)] == ["10.0.0"]
    choice = choose(Settings(arch=("gfx1151",)), KNOWN, view, KNOWN.releases["0.22.0"])
    assert choice.stack.rocm == "7.13" and "pass --rocm 10.0" in choice.notes[0].text


@pytest.mark.parametrize(
    ("rocm", "vllm", "warning"),
    [("10.2", "0.31.0", "block pointers"), ("7.14", "0.28.0", "one CPU core")],
)
def test_a_named_stack_with_a_known_fault_warns(tmp_path, rocm, vllm, warning):
    settings = Settings(arch=("gfx1151",), rocm=rocm)
    (note,) = choose(settings, KNOWN, host(tmp_path), KNOWN.releases[vllm]).notes
    assert note.warning and warning in note.text


def test_a_candidate_or_a_commit_gets_the_patches_of_its_release():
    for patch, version in itertools.product(patches.built_in("*"), KNOWN.releases):
        assert {patch.fits(version + end) for end in ("", "rc1", ".post0.dev3")} == {
            patch.fits(version)
        }


@pytest.mark.parametrize(
    ("version", "torch", "like"),
    [
        ("0.26.0", "2.11", ["0.26.0"]),
        ("0.26.1rc0.post0.dev900", "2.11", ["0.26.1rc0.post0.dev900", "0.27.0"]),
        ("0.0.0", "2.12", ["0.30.0", "0.29.0", "0.28.0"]),
        ("0.11.0.post0.dev9000", "2.99", [KNOWN.newest.version]),
        ("0.11.0", "2.8", ["0.11.0"]),
    ],
)
def test_a_source_between_releases_or_with_no_tag_is_placed_among_them(version, torch, like):
    assert KNOWN.likeness(Facts(version=version, torch=torch, torchvision="0.1")) == like


def test_an_installed_rocm_needs_rocm_smi_only_for_the_torch_that_asks_for_it(world):
    for version, lacks in {"0.22.0": (), "0.28.0": ("rocm_smi",), "0.36.0": ()}.items():
        settings = Settings(arch=("gfx1151",), rocm=str(world / "rocm"))
        assert choose(settings, KNOWN, HostView(), KNOWN.releases[version]).rocm.lacks == lacks


def test_every_omission_has_its_patch():
    speed = {patch.name for patch in patches.built_in("speed")}
    assert {name for name in speed if name.startswith("omit-")} == omissions.omissions().keys()
