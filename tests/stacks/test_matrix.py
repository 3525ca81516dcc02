import json
import os
import subprocess
import sys

import pytest

from rocmbuild.errors import UsageError
from rocmbuild.settings import Settings
from rocmbuild.stacks import catalogue, matrix

KNOWN = catalogue.load_catalogue(Settings())
DEFAULT = [matrix.MatrixSource("", KNOWN.releases["0.22.0"])]


def names(cells) -> list[str]:
    return [cell.name for cell in cells]


def test_every_release_and_target_is_built_or_has_a_reason():
    cells, left_out = matrix.cells(KNOWN, DEFAULT)
    every = [f"rocm{rocm}-{arch}" for rocm in KNOWN.stacks for arch in ("gfx1150", "gfx1151")]
    assert sorted(names(cells) + names(left_out)) == sorted(every)
    reasons = {cell.name: cell.reason for cell in left_out}
    assert "crash" in reasons["rocm7.1-gfx1151"]
    assert {name for name, reason in reasons.items() if "no torch 2.11" in reason} == {
        f"rocm{rocm}-{arch}" for rocm in ("10.1", "10.2") for arch in ("gfx1150", "gfx1151")
    }
    assert "only ever a nightly" in reasons["rocm7.0-gfx1150"]
    assert len(reasons) == 7


def test_another_vllm_adds_jobs_for_the_stacks_that_fit_and_renames_none():
    more = [matrix.MatrixSource(name, KNOWN.releases[name]) for name in ("0.31.0", "0.36.0")]
    cells, left_out = matrix.cells(KNOWN, [*DEFAULT, *more], archs=["gfx1151"])
    assert names(cells) == [
        *(f"rocm{rocm}-gfx1151" for rocm in ("7.2", "7.13", "7.14", "10.0")),
        *(f"vllm-0.31.0-rocm{rocm}-gfx1151" for rocm in ("7.2", "10.0", "10.1")),
        *(f"vllm-0.36.0-rocm{rocm}-gfx1151" for rocm in ("7.2", "10.1", "10.2")),
    ]
    assert "block pointers" in {c.name: c.reason for c in left_out}["vllm-0.31.0-rocm10.2-gfx1151"]


def test_a_crashing_cell_is_there_with_a_warning_once_its_release_is_named():
    (sound, crashing), left_out = matrix.cells(KNOWN, DEFAULT, "7.1")
    assert (crashing.name, sound.warning, left_out) == ("rocm7.1-gfx1151", "", [])
    assert "crash" in crashing.warning


def test_only_a_system_rocm_needs_an_image():
    cells, _ = matrix.cells(KNOWN, DEFAULT)
    sdk, _ = matrix.cells(KNOWN, DEFAULT, sdk_only=True)
    assert {cell.rocm for cell in cells if cell.image} == {"7.1", "7.2"}
    assert sdk == [cell for cell in cells if not cell.image]


def test_another_target_goes_only_with_the_stacks_that_have_a_torch_for_it():
    cells, left_out = matrix.cells(KNOWN, DEFAULT, archs=["gfx906"])
    assert {cell.compiler for cell in cells} == {"system"}
    assert matrix.LeftOut("rocm7.13-gfx906", "it has no torch for gfx906") in left_out


@pytest.mark.parametrize(
    ("rocm", "arch", "message"),
    [
        ("6.4", "gfx1151", "ROCm 6.4 is not in the catalogue"),
        ("auto", "gfx1511", "no target gfx1511"),
        ("7.13", "gfx906", "No job is left .*no torch for gfx906"),
    ],
)
def test_a_choice_that_gives_no_cell_is_refused(rocm, arch, message):
    with pytest.raises(UsageError, match=message):
        matrix.cells(KNOWN, DEFAULT, rocm, [arch])


def test_the_command_has_the_users_stacks_and_ignores_a_borrowed_target(tmp_path):
    (tmp_path / "rocmbuild.toml").write_text(
        '[[stack]]\nrocm = "11.0"\ncompiler = "sdk"\nindex = "file:///x/"\narchs = ["gfx1151"]\n'
    )
    done = subprocess.run(
        [sys.executable, "-m", "rocmbuild", "matrix", "--json"],
        env={"PATH": os.defpath, "PYTORCH_ROCM_ARCH": "gfx942"},
        cwd=tmp_path,
        capture_output=True,
        check=True,
    )
    last = json.loads(done.stdout)["include"][-1]
    assert (last["name"], last["rocm"], last["arch"]) == ("rocm11.0-gfx1151", "11.0", "gfx1151")
