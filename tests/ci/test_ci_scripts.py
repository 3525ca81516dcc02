import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tomllib
from pathlib import Path

import pytest

from rehearsal.standins.container_engine import instructions
from rocmbuild import files
from rocmbuild.settings import Settings
from rocmbuild.stacks import catalogue
from tests import world as worlds
from tests.user import CHECKOUT

NEWEST = catalogue.load_catalogue(Settings()).newest.version
BUILT = {
    "ok": True,
    "wheel": "/out/vllm-1-py3-none-any.whl",
    "stages": [{"seconds": 60}, {"seconds": 30}],
    "checks": [
        {"id": "wheel", "status": "ok"},
        {"id": "gpu", "status": "skip", "detail": "no kernel was run"},
    ],
}


@pytest.fixture
def cells(tmp_path):
    return tmp_path / "the cells"


@pytest.fixture
def ci(tmp_path, cells):
    def run(script: str, *argv: str | Path, **env: str) -> subprocess.CompletedProcess:
        folders = (tmp_path / "bin", Path(sys.executable).parent, os.defpath)
        base = {
            "PATH": os.pathsep.join(map(str, folders)),
            "HOME": str(tmp_path),
            "CELLS_DIR": str(cells),
            "ROCMBUILD_OFFLINE": "1",
        }
        command = [CHECKOUT / "ci" / script, *argv]
        return subprocess.run(command, env=base | env, cwd=tmp_path, capture_output=True, text=True)

    return run


@pytest.fixture
def program(tmp_path):
    """Put a shell script first on PATH."""

    def make(name: str, body: str) -> None:
        files.write(tmp_path / "bin" / name, f"#!/bin/sh\n{body}\n")
        (tmp_path / "bin" / name).chmod(0o755)

    return make


def seal(cell: Path) -> Path:
    wheel = cell / f"wheelhouse/vllm-1+{cell.name}-py3-none-any.whl"
    files.write(wheel, cell.name)
    files.write(wheel.with_name("SHA256SUMS"), f"{files.sha256(wheel)}  {wheel.name}\n")
    return wheel


@pytest.mark.parametrize("cell", [["7.14", "gfx1150,gfx1151"], ["rocm7.14-gfx1150-gfx1151"]])
def test_a_cell_is_one_rocmbuild_all_with_the_users_flags(ci, program, cells, cell):
    program("rocmbuild", 'printf "%s\\n" "$ROCMBUILD_OUT" "$ROCMBUILD_WORK_DIR" "$@"')
    assert ci("build-cell", *cell, "--with", "a; $(b)", ROCMBUILD_WORK_DIR="/w").returncode == 0
    folder = cells / "rocm7.14-gfx1150-gfx1151"
    assert (folder / "result.json").read_text().splitlines() == [
        *(str(folder / "wheelhouse"), "/w", "all", "--rocm", "7.14", "--arch", "gfx1150,gfx1151"),
        *("--json", "--with", "a; $(b)"),
    ]


def test_a_cell_that_rocmbuild_refuses_keeps_its_exit_code_and_reaches_the_table(ci, cells):
    assert ci("build-cell", "6.4", "gfx1151").returncode == 2
    done = ci("results.py", "table", cells)
    assert done.returncode == 1
    assert re.search(r"rocm6.4-gfx1151 \| failed .* ROCm 6.4 is not in the catalogue", done.stdout)


def test_a_failed_cell_keeps_the_log_that_its_error_names(ci, program, cells, tmp_path):
    files.write(tmp_path / "vllm.log", "error: no member")
    program("rocmbuild", """echo '{"error": {"log": "vllm.log"}}'; exit 6""")
    assert ci("build-cell", "7.13", "gfx1151").returncode == 6
    assert (cells / "rocm7.13-gfx1151/failure.log").read_text() == "error: no member"


@pytest.mark.parametrize("argv", [[], ["7.13"], ["7.13", "--bundle"]])
def test_half_a_cell_is_a_usage_error(ci, cells, argv):
    done = ci("build-cell", *argv)
    assert (done.returncode, done.stderr[:6], cells.exists()) == (2, "usage:", False)


@pytest.mark.parametrize(
    ("env", "compilers"),
    [
        ({"ROCMBUILD_ROCM": ""}, {"sdk"}),
        ({"SYSTEM_ROCM_RUNNER": "large"}, {"sdk", "system"}),
        ({"ROCMBUILD_ROCM": "7.2"}, {"system"}),
    ],
)
def test_system_stacks_need_a_runner_for_them_or_to_be_named(ci, env, compilers):
    (line,) = ci("list-cells", **env).stdout.splitlines()
    listed = json.loads(line.removeprefix("cells="))
    assert {cell["compiler"] for cell in listed} == compilers
    workflow = (CHECKOUT / ".github/workflows/matrix.yml").read_text()
    assert set(re.findall(r"\bmatrix\.(\w+)", workflow)) <= listed[0].keys()


@pytest.mark.parametrize(
    ("env", "added"),
    [
        ({"GITHUB_EVENT_NAME": "push"}, {NEWEST}),
        ({"GITHUB_EVENT_NAME": "schedule"}, {NEWEST, "main"}),
        ({"ROCMBUILD_VLLM": "pr/5"}, set()),
    ],
)
def test_the_newest_vllm_is_always_built_and_main_on_a_schedule(ci, program, cells, env, added):
    listed = json.loads(ci("list-cells", **env).stdout.removeprefix("cells="))
    assert {cell["vllm"] for cell in listed} == {Settings().vllm if added else "", *added}
    program("rocmbuild", 'echo "$ROCMBUILD_KEEP_VLLM" "$@"')
    for cell in listed[0], listed[-1]:
        assert ci("build-cell", cell["name"]).returncode == 0
        words = f"no all --rocm {cell['rocm']} --arch {cell['arch']} --json"
        said = (cells / cell["name"] / "result.json").read_text().strip()
        assert said == words + f" --vllm {cell['vllm']}" * cell["name"].startswith("vllm-")


def test_a_new_release_is_proposed_once_and_the_job_fails_until_it_is(ci, program, tmp_path):
    origin, row = tmp_path / "origin", "build/catalogue/releases.toml"
    shutil.copytree(CHECKOUT / "ci", origin / "ci")
    scripts = {
        "update-pins": f'[ -z "$NEW" ] || echo "version = \\"$NEW\\"" >>{row}',
        "make-docs": "",
    }
    for name, body in scripts.items():
        files.write(origin / "scripts" / name, f"#!/bin/sh\n{body}\n")
        (origin / "scripts" / name).chmod(0o755)
    for name in (row, "docs/reference/releases.md"):
        files.write(origin / name, "")
    worlds.repository(origin, files.fresh(tmp_path / "empty"))
    opened = tmp_path / "opened"
    opened.touch()
    create = f'[ -n "$ALLOWED" ] && echo "$@" >>{opened}'
    program("gh", f'if [ "$2" = list ]; then cat {opened}; else {create}; fi')
    results = []
    runs = (("", "1"), ("0.37.0", ""), ("0.37.0", ""), ("0.37.0", "1"), ("0.37.0", "1"))
    for number, (new, allowed) in enumerate(runs):
        worlds.git(tmp_path, "clone", "-q", origin, clone := tmp_path / f"clone{number}")
        code = ci(clone / "ci/propose-releases", NEW=new, ALLOWED=allowed).returncode
        results.append((code, opened.read_text().count("pr create --head catalogue/vllm-0.37.0")))
    assert results == [(0, 0), (1, 0), (1, 0), (0, 1), (0, 1)]
    worlds.git(origin, "grep", "-q", "0.37.0", "catalogue/vllm-0.37.0", "--", row)


def test_the_table_says_what_was_not_proven_and_which_cell_vanished(ci, cells):
    files.write_json(cells / "a/result.json", BUILT)
    assert ci("results.py", "table", cells).returncode == 0
    done = ci("results.py", "table", cells, PLANNED_CELLS='[{"name": "a"}, {"name": "b"}]')
    built, vanished = done.stdout.splitlines()[2:]
    assert built == "| a | ok | 1.5 | wheel | gpu (skip) | vllm-1-py3-none-any.whl |"
    assert (done.returncode, "left no result" in vanished) == (1, True)


def test_a_compilers_words_stay_text_in_the_table(ci, cells):
    error = {"stage": "vllm", "message": "a | b\n<T> [c](d)"}
    files.write_json(cells / "a/result.json", {"ok": False, "error": error})
    (line,) = ci("results.py", "table", cells).stdout.splitlines()[2:]
    assert line == r"| a | failed in vllm |  |  |  | a \| b \<T\> \[c\](d) |"


@pytest.mark.parametrize(("status", "code"), [("ok", 0), ("skip", 1)])
def test_the_gpu_job_passes_only_if_kernels_ran(ci, program, cells, status, code):
    seal(cells / "a")
    answer = {"ok": True, "checks": [{"id": "gpu", "status": status, "detail": "why"}]}
    program("rocmbuild", f"echo '{json.dumps(answer)}'")
    assert ci("prove-gpu").returncode == code
    assert [path.name for path in cells.iterdir()] == ["a"]


def test_a_release_has_each_wheel_and_wheelhouse_with_their_sums(ci, cells, tmp_path):
    wheels, out = [seal(cells / name).name for name in "ab"], tmp_path / "release"
    assert ci("pack-release", out).returncode == 0
    sums = {line[66:]: line[:64] for line in (out / "SHA256SUMS").read_text().splitlines()}
    expected = [*wheels, "wheelhouse-a.tar", "wheelhouse-b.tar"]
    assert sums == {name: files.sha256(out / name) for name in expected}
    with tarfile.open(out / "wheelhouse-b.tar") as archive:
        assert f"wheelhouse/{wheels[1]}" in archive.getnames()


def test_a_changed_wheel_is_not_released(ci, cells, tmp_path):
    seal(cells / "a").write_text("changed")
    assert ci("pack-release", "release").returncode == 7
    assert not any((tmp_path / "release").iterdir())


def test_a_release_is_published_only_if_every_cell_passed(ci, program, cells, tmp_path):
    program("gh", 'echo "$@"')
    files.write(tmp_path / "release/SHA256SUMS", "")
    files.write_json(cells / "a/result.json", BUILT)
    said = ci("publish-release", "v1", "release").stdout
    assert "gpu (skip)" in said
    assert said.endswith("-- v1 release/SHA256SUMS\n")
    files.write_json(cells / "b/result.json", {"ok": False})
    refused = ci("publish-release", "v1", "release")
    assert (refused.returncode, refused.stdout) == (7, "")


def test_off_githubs_runners_the_disk_is_only_checked(ci, program, tmp_path):
    program("sudo", "touch asked")
    assert ci("prepare-runner", "999999999", RUNNER_ENVIRONMENT="self-hosted").returncode == 3
    assert not (tmp_path / "asked").exists()


def test_an_image_gets_settings_by_name_so_that_no_credential_shows(ci, program):
    program("docker", 'printf "%s\\n" "$@"')
    done = ci("in-image", "rocm/dev", "ci/build-cell", "a b", ROCMBUILD_TORCH_INDEX="secret")
    assert "--env\nROCMBUILD_TORCH_INDEX\n" in done.stdout
    assert done.stdout.endswith("ci/build-cell\na b\n")
    assert "secret" not in done.stdout


def test_workflows_run_only_scripts_that_are_here():
    for workflow in (CHECKOUT / ".github/workflows").iterdir():
        for script in re.findall(r"\brun: (?:bash )?(\S+)", workflow.read_text()):
            assert os.access(CHECKOUT / script, os.X_OK), f"{workflow.name}: {script}"


def test_the_containerfile_copies_all_that_the_package_is_made_of():
    steps = instructions((CHECKOUT / "build/Containerfile").read_text())
    copied = {word for keyword, rest in steps if keyword == "COPY" for word in rest.split()[:-1]}
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())
    assert {path[1:] for path in project["tool"]["scikit-build"]["sdist"]["include"]} <= copied
    assert all((CHECKOUT / path).exists() for path in copied)
