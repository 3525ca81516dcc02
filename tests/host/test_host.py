"""Facts about the machine, read from made-up trees."""

import getpass
import os
import socket
from pathlib import Path

import pytest

from rocmbuild.host import resources, system
from rocmbuild.host.gpus import find_gpus
from rocmbuild.host.resources import GIB
from rocmbuild.host.saved import Anonymiser
from rocmbuild.host.view import HostView
from tests.data.hosts.builder import NODES, Changes, clear_variables, gpu, write_tree

MEMINFO: Changes = {"proc/meminfo": "MemTotal: 134217728 kB\nMemAvailable: 104857600 kB"}


@pytest.fixture(autouse=True)
def _sixteen_cores(monkeypatch: pytest.MonkeyPatch, tmp_path: Path) -> None:
    clear_variables(monkeypatch, tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(16)))


@pytest.mark.parametrize(
    ("version", "arch", "is_apu"),
    [(110501, "gfx1151", True), (110500, "gfx1150", True), (90010, "gfx90a", False)],
)
def test_a_gpu_is_named_from_its_target_version(
    version: int, arch: str, is_apu: bool, tmp_path: Path
) -> None:
    nodes: Changes = {f"{NODES}/0/properties": gpu(0), f"{NODES}/1/properties": gpu(version, 129)}
    (found,) = find_gpus(HostView(write_tree(tmp_path, nodes)))
    assert (found.arch, found.is_apu) == (arch, is_apu)
    assert found.render_node == Path("/dev/dri/renderD129")


def test_gpus_come_in_the_order_of_their_nodes(tmp_path: Path) -> None:
    nodes: Changes = {f"{NODES}/10/properties": gpu(110000), f"{NODES}/2/properties": gpu(110501)}
    assert [g.arch for g in find_gpus(HostView(write_tree(tmp_path, nodes)))] == [
        "gfx1151",
        "gfx1100",
    ]


def test_the_tightest_version_2_group_above_us_binds(tmp_path: Path) -> None:
    groups: Changes = {
        "proc/self/cgroup": "0::/a/b",
        "sys/fs/cgroup/a/b/memory.max": "max",
        "sys/fs/cgroup/a/b/cpu.max": "max 100000",
        "sys/fs/cgroup/a/cpu.max": "250000 100000",
        "sys/fs/cgroup/a/memory.max": str(16 * GIB),
        "sys/fs/cgroup/a/memory.current": str(10 * GIB),
        "sys/fs/cgroup/a/memory.stat": f"inactive_file {3 * GIB}\nactive_file {GIB}",
    }
    view = HostView(write_tree(tmp_path, MEMINFO | groups))
    assert resources.cores(view) == 3
    assert (resources.available_memory(view), resources.total_memory(view)) == (10 * GIB, 16 * GIB)


def test_version_1_limits_bind_and_count_the_cache_of_groups_below(tmp_path: Path) -> None:
    groups: Changes = {
        "proc/self/cgroup": "4:memory:/job\n2:cpu,cpuacct:/job",
        "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "-1",
        "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
        "sys/fs/cgroup/cpu,cpuacct/job/cpu.cfs_quota_us": "400000",
        "sys/fs/cgroup/cpu,cpuacct/job/cpu.cfs_period_us": "100000",
        "sys/fs/cgroup/memory/job/memory.limit_in_bytes": str(8 * GIB),
        "sys/fs/cgroup/memory/job/memory.usage_in_bytes": str(7 * GIB),
        "sys/fs/cgroup/memory/job/memory.stat": f"inactive_file 0\ntotal_inactive_file {5 * GIB}",
    }
    view = HostView(write_tree(tmp_path, MEMINFO | groups))
    assert (resources.cores(view), resources.available_memory(view)) == (4, 6 * GIB)


@pytest.mark.parametrize(("available", "jobs"), [(100, 16), (30, 12), (5, 2), (1, 1)])
def test_jobs_are_bounded_by_cores_and_by_memory(available: int, jobs: int, tmp_path: Path) -> None:
    tree = write_tree(tmp_path, {"proc/meminfo": f"MemAvailable: {available << 20} kB"})
    assert resources.job_count(HostView(tree)) == jobs


@pytest.mark.parametrize(("available", "largest", "jobs"), [(5, 3, 1), (6, 3, 2), (5, 1, 2)])
def test_jobs_leave_room_for_the_largest_compile(available, largest, jobs, tmp_path):
    tree = write_tree(tmp_path, {"proc/meminfo": f"MemAvailable: {available << 20} kB"})
    assert resources.job_count(HostView(tree), largest) == jobs


@pytest.mark.parametrize("relative", [False, True])
def test_no_link_leads_out_of_a_tree(relative: bool, tmp_path: Path) -> None:
    outside = write_tree(tmp_path / "outside", {"version": "real"})
    tree = write_tree(tmp_path / "tree", {})
    (tree / "link").symlink_to("../outside" if relative else outside)
    view = HostView(tree)
    assert (view.read("/link/version"), view.glob("/", "l*/*")) == ("", [])
    assert not view.exists("/../outside/version")


def test_an_absolute_link_is_followed_inside_the_tree(tmp_path: Path) -> None:
    write_tree(tmp_path, {"opt/rocm-7.2.4/.info/version": "7.2.4"})
    (tmp_path / "opt/rocm").symlink_to("/opt/rocm-7.2.4")
    view = HostView(tmp_path)
    assert view.read("/opt/rocm/.info/version") == "7.2.4"
    assert view.glob("/opt/rocm", "*/version") == [Path("/opt/rocm/.info/version")]


def test_a_loop_of_links_and_a_pipe_read_as_empty(tmp_path: Path) -> None:
    (tmp_path / "loop").symlink_to("/loop")
    os.mkfifo(tmp_path / "pipe")
    assert HostView(tmp_path).read("/loop") == HostView(tmp_path).read("/pipe") == ""


def test_the_live_view_reads_the_kernels_own_files() -> None:
    assert HostView().read(system.KERNEL_RELEASE) == os.uname().release
    assert resources.total_memory(HostView()) > 0


def test_a_live_node_is_usable_only_if_it_opens(tmp_path: Path) -> None:
    write_tree(tmp_path, {"opens": "", "refuses/inner": ""})
    nodes = [HostView().node(tmp_path / name) for name in ("opens", "refuses", "absent")]
    assert [node and node.usable for node in nodes] == [True, False, None]


def test_an_interpreter_of_uv_comes_before_the_systems(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setenv("UV_PYTHON_INSTALL_DIR", "/uv")
    names = ("bin/python3.12", "lib/python3.12/os.py", "include/python3.12/Python.h")
    managed: Changes = {f"uv/cpython-3.12.9-linux-x86_64-gnu/{name}": "" for name in names}
    view = HostView(write_tree(tmp_path, managed | {"usr/bin/python3.12": ""}))
    assert [python.has_header for python in system.pythons(view, "3.12")] == [True, False]


@pytest.mark.parametrize("user", ["rocm", "user", "host"])
def test_a_user_with_a_common_name_leaves_system_paths_alone(
    user: str, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setattr(getpass, "getuser", lambda: user)
    monkeypatch.setattr(socket, "gethostname", lambda: "attic")
    names, own = Anonymiser(), Path("/data/attic", user)
    assert names.hide_path(Path("/opt/rocm/lib")) == Path("/opt/rocm/lib")
    assert (
        names.hide_path(own) == names.hide_path(names.hide_path(own)) == Path("/data/_host_/_user_")
    )
    assert names.reveal("/data/_host_/_user_") == str(own)
    assert names.hide_path(Path("/home/somebody/bin")) == Path("/home/_other_/bin")
