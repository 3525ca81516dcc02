"""The parsers that we wrote, on seeded random input, and the limits on what they take."""

import contextlib
import importlib.util
import io
import os
import resource
import shutil
import struct
import subprocess
import tarfile
import zipfile
import zlib
from pathlib import Path

import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from rocmbuild import diagnose, files
from rocmbuild.errors import FetchError
from rocmbuild.host.gpus import find_gpus
from rocmbuild.host.view import HostView
from rocmbuild.kernels import reach
from rocmbuild.sources import trees
from rocmbuild.verify.wheel import judge_contents
from rocmbuild.wheels import bundles, contents, write
from tests.user import PROGRAM
from tests.world import TINY

_spec = importlib.util.spec_from_file_location(
    "b", TINY / "torch/torch/share/cmake/Torch/bundle.py"
)
_spec.loader.exec_module(maker := importlib.util.module_from_spec(_spec))
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=150)
KERNELS = st.dictionaries(st.sampled_from(["gfx1150", "gfx1151", "gfx90a"]), st.integers(1, 30))
FORMS = st.sampled_from([None, (1, 0), (2, 0), (2, 1), (3, 1)])


def packed(kernels, form):
    plain = maker.bundle(kernels)
    if form is None:
        return plain
    body = zstandard.compress(plain) if form[1] else zlib.compress(plain)
    layout, sizes = {1: ("I", []), 2: ("II", [len(body) + 24]), 3: ("QQ", [len(body) + 32])}[
        form[0]
    ]
    return b"CCOB" + struct.pack(f"<HH{layout}8x", *form, *sizes, len(plain)) + body


def count(data):
    return bundles.count_kernels(io.BytesIO(data), 0, len(data))


@seeded
@given(st.lists(st.tuples(KERNELS, FORMS, st.integers(0, 5000)), max_size=4))
def test_bundles_in_any_form_and_padding_add_up(parts):
    data = b"".join(packed(kernels, form) + bytes(gap) for kernels, form, gap in parts)
    archs = {arch for kernels, _, _ in parts for arch in kernels}
    assert count(data) == {arch: sum(part[0].get(arch, 0) for part in parts) for arch in archs}


@seeded
@given(KERNELS, FORMS, st.lists(st.tuples(st.integers(0), st.integers(0, 255)), max_size=5))
def test_a_damaged_bundle_is_refused_or_read_and_never_a_crash(kernels, form, damage):
    data = bytearray(packed(kernels, form))
    with pytest.raises(bundles.DamagedBundle):
        count(bytes(data[:-5]))
    for place, value in damage:
        data[place % len(data)] = value
    with contextlib.suppress(bundles.DamagedBundle):  # Any other exception fails the test.
        assert len(count(bytes(data))) <= len(kernels)


@seeded
@given(st.text(), st.integers(9, 12), st.integers(0, 15), st.integers(0, 15))
def test_a_gpu_is_found_whatever_else_sysfs_says(tmp_path_factory, noise, major, minor, step):
    root = tmp_path_factory.getbasetemp() / "sysfs"
    file = root / "sys/class/kfd/kfd/topology/nodes/1/properties"
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(f"{noise}\ngfx_target_version {major}{minor:02}{step:02}\n")
    assert [gpu.arch for gpu in find_gpus(HostView(root))] == [f"gfx{major}{minor:x}{step:x}"]


@seeded
@given(st.binary(max_size=300), st.binary(max_size=300))
def test_a_fault_is_found_in_any_noise(before, after):
    log = before + b"\nc++: fatal error: Killed signal terminated program cc1plus\n" + after
    (finding,) = diagnose.of_output(log).findings
    assert (finding.kind, finding.line_number) == ("compiler-oom", before.count(b"\n") + 2)


def refusal(*words):
    """What the command says, with 400 MB of memory and 10 s of processor time."""

    def limit():
        resource.setrlimit(resource.RLIMIT_DATA, (400 << 20,) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (10, 10))

    result = subprocess.run([PROGRAM, *words], preexec_fn=limit, capture_output=True, text=True)
    assert result.returncode == 2, result.stderr
    return result.stderr


def test_a_log_or_a_settings_file_past_its_limit_is_refused(tmp_path):
    (huge := tmp_path / "huge").touch()
    os.truncate(huge, 9 << 30)
    assert "is over 8 GiB" in refusal("explain", huge)
    assert "is over 16 MiB" in refusal("plan", "--config", huge)


@pytest.mark.parametrize(
    ("name", "size", "said"),
    [("a.so", 200 << 30, "unpacks to over 128 GiB"), ("a-1.dist-info/METADATA", 1 << 30, "64 MiB")],
)
def test_a_wheel_past_its_limits_is_refused(tmp_path, name, size, said):
    with zipfile.ZipFile(tmp_path / "a.whl", "w") as wheel:
        wheel.writestr(name, "")
        wheel.getinfo(name).file_size = size
    assert said in refusal("inspect", tmp_path / "a.whl")


@pytest.mark.parametrize(
    ("row", "status", "said"),
    [
        ("a.py,,0", "warn", "RECORD has no hash for 1 files"),
        ("a.py,sha256=AAAA,0", "fail", "a.py differs from RECORD"),
        ("", "fail", "a.py is not in RECORD"),
    ],
)
def test_a_careless_record_is_a_warning_and_a_wrong_one_fails(tmp_path, row, status, said):
    site = write.unpack(write.make(tmp_path, "a", "1", {"a.py": b""}), tmp_path / "site")
    record = site / "a-1.dist-info/RECORD"
    record.write_text(record.read_text().partition("\n")[2] + row)
    wheel = shutil.make_archive(tmp_path / "edited", "zip", site)
    check = judge_contents(contents.of_wheel(Path(wheel)), (), None)
    assert (check.status, check.detail) == (status, said)


def test_what_is_no_wheel_is_refused(tmp_path):
    assert "not a zip file" in refusal("inspect", __file__)
    assert "no valid name and version" in refusal("inspect", write.make(tmp_path, "a", "one"))


@pytest.mark.parametrize(
    ("name", "kind", "link"),
    [
        ("top/../../escaped", tarfile.REGTYPE, ""),
        ("top/link", tarfile.SYMTYPE, "../../.."),
        ("top/link", tarfile.SYMTYPE, "/"),
        ("top/link", tarfile.LNKTYPE, "/etc/hostname"),
    ],
)
def test_no_archive_writes_outside_its_folder(tmp_path, name, kind, link):
    entry = tarfile.TarInfo(name)
    entry.type, entry.linkname = kind, link
    with tarfile.open(tmp_path / "a.tar", "w") as tar:
        tar.addfile(entry)
    with pytest.raises(FetchError, match="can't be unpacked"):
        trees.unpack(tmp_path / "a.tar", tmp_path / "inside/tree")
    assert not list(tmp_path.rglob("escaped"))


def test_no_wheel_writes_outside_its_folder(tmp_path):
    wheel = write.make(tmp_path, "a", "1", {"../escaped": b""})
    assert list(tmp_path.rglob("escaped")) == [] and write.unpack(wheel, tmp_path / "site")
    assert list(tmp_path.rglob("escaped")) == [tmp_path / "site/escaped"]


def test_a_cxx_place_is_the_whole_function_with_its_macros(tmp_path):
    def places(text):
        files.write(tmp_path / "csrc/a.cu", text)
        return reach.Code(tmp_path).places("op", r"\bop\b")

    base = (
        "namespace n {\n#define INNER \\\n 128\n#define OUTER (x == INNER)\n#define UNUSED 7\n"
        'void other() { say("}"); }\nvoid use() {\n  if (OUTER && y) {\n    op(1);\n  }\n}\n}\n'
        'TORCH_LIBRARY(a, m) {\n  m.def("op",\n  first);\n  m.def("more", second);\n}\n'
    )
    for old, matters in {"&& y": 1, "128": 1, "first": 1, "say": 0, "7": 0, "second": 0}.items():
        assert (places(base) != places(base.replace(old, "z"))) == matters, old


def test_places_are_the_functions_that_use_a_name_and_not_the_comments(tmp_path):
    def places(text):
        files.write(tmp_path / "vllm/a.py", text)
        return reach.Code(tmp_path).places("op", r"\bop\b")

    base = "class A:\n    def use(self):\n        op(1)\n    def other(self):\n        pass\n"
    assert list(places(base)) == ["vllm/a.py:A.use"]
    assert places(base) == places("# op\n" + base.replace("pass", "return 1"))
    assert places(base) != places(base.replace("op(1)", "op(2)"))
    assert list(places("op(")) == ["vllm/a.py:unreadable"]
