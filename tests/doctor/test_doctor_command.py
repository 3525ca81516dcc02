"""The command: its verdicts and exit codes, --save, and --root."""

import getpass
import json
import socket
import subprocess
import sys
from pathlib import Path
from typing import Any

import pytest

from rocmbuild import settings
from rocmbuild.doctor.bug_report import save
from rocmbuild.doctor.examination import examine
from rocmbuild.host.saved import MANIFEST, Recorder, open_root
from tests.data.hosts.builder import (
    CARD,
    GPU,
    HEALTHY,
    KERNEL,
    checks_of,
    clear_variables,
    gpu,
    write_host,
    write_tree,
)

PLAIN = (GPU, KERNEL, "proc/meminfo", "etc/os-release", "dev/kfd", "opt/rocm/.info/version")
PLAIN += (f"{CARD}/mem_info_gtt_total", "sys/module/ttm/parameters/pages_limit")


@pytest.fixture(autouse=True)
def _no_settings(monkeypatch: pytest.MonkeyPatch, tmp_path: Path) -> None:
    clear_variables(monkeypatch, tmp_path)


def run(*words: str | Path) -> subprocess.CompletedProcess[str]:
    argv = [sys.executable, "-m", "rocmbuild", "doctor", *map(str, words)]
    return subprocess.run(argv, capture_output=True, text=True, check=False, timeout=120)


def doctor(*words: str | Path) -> tuple[int, dict[str, Any]]:
    done = run("--json", *words)
    return done.returncode, json.loads(done.stdout)


def everything_in(folder: Path) -> str:
    return "\n".join(
        f"{path.relative_to(folder)}\n{path.read_text() if path.is_file() else ''}"
        for path in folder.rglob("*")
    )


@pytest.mark.parametrize(
    ("changes", "code", "build", "serve", "archs"),
    [
        ({}, 0, True, True, ["gfx1151"]),
        ({"sys": None, "dev": None}, 0, True, False, []),
        ({"sys": None, "dev/dxg": ""}, 0, True, False, []),
        ({"dev/kfd": None}, 3, True, False, ["gfx1151"]),
        ({"usr/bin/git": None}, 3, False, True, ["gfx1151"]),
    ],
    ids=["healthy", "no gpu", "wsl", "unusable gpu", "no git"],
)
def test_the_two_verdicts_are_independent(
    changes: Any, code: int, build: bool, serve: bool, archs: list[str], tmp_path: Path
) -> None:
    found, answer = doctor("--root", write_host(tmp_path / "host", changes))
    assert (found, answer["ok"]) == (code, code == 0)
    assert (answer["fit_to_build"], answer["fit_to_serve"]) == (build, serve)
    assert [one["arch"] for one in answer["gpus"]] == archs
    assert {tuple(check) for check in answer["checks"]} == {("id", "status", "detail", "fix")}


def test_the_text_ends_with_the_verdicts_and_what_failed(tmp_path: Path) -> None:
    done = run("--root", write_host(tmp_path / "host", {KERNEL: "6.8.0"}))
    assert done.stderr == ""
    assert done.stdout.splitlines()[-2:] == ["Fit to build: yes", "Fit to serve: no (kernel)"]


def test_wsl_is_not_said_to_be_unable_to_serve(tmp_path: Path) -> None:
    said = run("--root", write_host(tmp_path / "host", {"sys": None, "dev/dxg": ""})).stdout
    assert "0.29" in said and said.splitlines()[-1].startswith("Fit to serve: unknown")


def test_a_kernel_argument_that_overrides_the_limit_is_named(tmp_path: Path) -> None:
    changes = {"proc/meminfo": "MemTotal: 65431142 kB"}
    changes["proc/cmdline"] = "root=UUID=1 ttm.pages_limit=1 ttm.pages-limit=32505856 quiet"
    _, answer = doctor("--root", write_host(tmp_path / "host", changes))
    fix = next(check["fix"] for check in answer["checks"] if check["id"] == "gtt")
    assert f"ttm.pages-limit=32505856 to ttm.pages_limit={54 << 18}" in fix and "tee" not in fix


def test_doctor_makes_no_folder(tmp_path: Path) -> None:
    _, answer = doctor("--work-dir", tmp_path / "work", "--cache-dir", tmp_path / "cache")
    assert "disk" in [check["id"] for check in answer["checks"]]
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("flags", [(), ("--python", sys.executable)], ids=["version", "path"])
def test_a_save_of_this_machine_replays_the_same_without_its_path(
    flags: tuple[str, ...], tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    live = doctor("--save", tmp_path / "save", *flags)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert doctor("--root", tmp_path / "save", *flags) == live
    text = everything_in(tmp_path / "save")
    assert f"{Path.home()}/" not in text
    assert len(text) < 50_000


def test_a_save_names_no_person_machine_or_unrelated_package(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setenv("HOME", "/home/marguerite")
    monkeypatch.setenv("ROCM_PATH", "/data/halo-attic/marguerite/rocm")
    monkeypatch.setattr(getpass, "getuser", lambda: "marguerite")
    monkeypatch.setattr(socket, "gethostname", lambda: "halo-attic.example.org")
    python, group = "home/marguerite/python", "user.slice/user-4711.slice"
    changes = {
        KERNEL: "6.18.7-halo-attic",
        "data/halo-attic/marguerite/rocm/.info/version": "7.13.0",
        "home/marguerite/env/bin/python3.12": "",
        "home/marguerite/env/pyvenv.cfg": f"home = /{python}/bin\nprompt = secret-project",
        f"{python}/lib/python3.12/os.py": "",
        f"{python}/include/python3.12/Python.h": "",
        "proc/self/cgroup": f"0::/{group}",
        f"sys/fs/cgroup/{group}/memory.max": str(20 << 30),
        f"{CARD}/fw_version": None,
    }
    recorder = Recorder(open_root(write_tree(tmp_path / "host", HEALTHY | changes)))
    flags: dict[str, object] = {"python": "/home/marguerite/env/bin/python3.12"}
    report = examine(settings.load(flags), recorder)
    save(recorder, tmp_path / "save")

    text = everything_in(tmp_path / "save")
    private = ("marguerite", "halo-attic", "4711", "secret", "7391827364554637281", "private")
    assert [word for word in private if word in text] == []
    replayed = checks_of(tmp_path / "save", flags)
    assert list(replayed.values()) == [*report.build, *report.serve]
    assert "~/python/include" in replayed["python-headers"].detail
    assert "20.0 GiB" in replayed["memory"].detail
    assert replayed["rocm-path"].status == replayed["firmware"].status == "ok"


def test_a_save_leaves_out_other_vendors_devices(tmp_path: Path) -> None:
    doctor("--root", write_host(tmp_path / "host", {"sys/class": None}), "--save", "save")
    assert [path.name for path in tmp_path.glob("save/sys/bus/pci/devices/*")] == ["0000:c5:00.0"]


def test_a_save_replaces_an_earlier_one_whole(tmp_path: Path) -> None:
    doctor("--root", write_host(tmp_path / "first"), "--save", "save")
    assert (tmp_path / "save/opt").exists()
    assert (
        doctor("--root", write_host(tmp_path / "second", {"opt": None}), "--save", "save")[0] == 0
    )
    assert not (tmp_path / "save/opt").exists()


@pytest.mark.parametrize("earlier_save", [False, True])
def test_a_save_never_replaces_the_users_files(earlier_save: bool, tmp_path: Path) -> None:
    if earlier_save:
        doctor("--save", "save")
    write_tree(tmp_path / "save", {"etc/notes.txt": "mine"})
    code, answer = doctor("--save", "save")
    assert code == 2
    assert "no part of a save" in answer["error"]["message"]
    assert (tmp_path / "save/etc/notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("contents", "message"),
    [(None, "not a folder"), ('{"format": 99, "nodes": 1}', "format 99"), ("{", "damaged")],
)
def test_a_root_that_cant_be_read_is_a_usage_error(
    contents: str | None, message: str, tmp_path: Path
) -> None:
    if contents:
        write_tree(tmp_path / "host", {MANIFEST: contents})
    code, answer = doctor("--root", "host")
    assert code == 2
    assert message in answer["error"]["message"]


@pytest.mark.parametrize("left_out", [None, *PLAIN])
def test_what_a_handwritten_tree_leaves_out_is_no_fault(
    left_out: str | None, tmp_path: Path
) -> None:
    tree = write_tree(tmp_path / "host", {n: HEALTHY[n] for n in PLAIN if n != left_out})
    checks = checks_of(tree)
    assert [check for check in checks.values() if check.status == "fail"] == []
    assert checks["git"].status == checks["disk"].status == "skip"


def test_nonsense_in_every_file_gives_no_failure(tmp_path: Path) -> None:
    nonsense = dict.fromkeys([*HEALTHY, "proc/self/cgroup"], "\0 ² : x\n-")
    checks = checks_of(write_tree(tmp_path / "host", nonsense | {GPU: gpu(110501)}))
    assert {checks[id].status for id in ("kernel", "memory", "gtt", "firmware")} == {"skip"}


def test_a_node_with_no_permissions_is_closed_even_to_root(tmp_path: Path) -> None:
    tree = write_tree(tmp_path / "host", {GPU: gpu(110501), "dev/kfd": ""})
    assert checks_of(tree)["kfd-access"].status == "ok"
    (tree / "dev/kfd").chmod(0)
    found = checks_of(tree)["kfd-access"]
    assert (found.status, "mode 000" in found.detail) == ("fail", True)
    assert "usermod -aG render" in found.fix
