"""A stand-in for a vendor's index: its files, and a server for them on loopback."""

import contextlib
import functools
import re
import threading
from collections.abc import Iterator
from http import HTTPStatus
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from rehearsal import amd_tree, roots, standin_sdk, standin_torch
from rehearsal.places import CACHE, HOME, making
from rocmbuild import files
from rocmbuild.packages import pins
from rocmbuild.packages.supply import Supply
from rocmbuild.packages.uv import Python
from rocmbuild.process import Task
from rocmbuild.settings import Settings
from rocmbuild.wheelhouse import simple_index
from rocmbuild.wheels import write

INDEXES = HOME / "indexes"
_PUBLIC = ("torch==2.11.0", "torchvision==0.26.0", "triton==3.6.0")
_SUFFIX = "rocm7.2.standin"


def for_rocm(release: str, python: Python) -> Path:
    return like_pytorchs(python) if release == "7.2" else like_amds(release, python)


def like_pytorchs(python: Python) -> Path:
    """torch, torchvision and triton-rocm for ROCm 7.2, as on PyTorch's own index."""
    folder = INDEXES / f"rocm7.2-{_digest(python, 'standin_[nt]*.py')}"
    if not folder.exists():
        with making(folder, "the stand-in torch") as draft:
            torch, vision, triton = unpack_public(python, draft / "scratch")
            standin_torch.convert(torch, draft / "scratch/hipify", [vision / "torchvision/_C.so"])
            standin_torch.relabel(torch, vision, _SUFFIX, ["triton-rocm==3.6.0"])
            write.repack(torch, draft, "torch", f"2.11.0+{_SUFFIX}", compress=False)
            write.repack(vision, draft, "torchvision", f"0.26.0+{_SUFFIX}", compress=False)
            write.repack(triton, draft, "triton-rocm", "3.6.0", compress=False)
            # The real index has old copies of common packages, which must never win.
            write.make(draft, "cmake", "3.25.0", summary="A decoy")
            files.remove(draft / "scratch")
            write_pages(draft)
    return folder


def like_amds(release: str, python: Python) -> Path:
    """The pip SDK and its torch: 7.13 as on AMD's index for gfx1151, 7.14 as on the multi-arch."""
    base, tree = like_pytorchs(python), amd_tree.make(roots.with_rocm(), roots.without_rocm())
    key = files.digest([base.name, tree.name, _digest(python, "standin_[rs]*")])
    folder = INDEXES / f"rocm{release}-{key}"
    if folder.exists():
        return folder
    version, suffix = f"{release}.0", f"rocm{release}.0.standin"
    devices = () if release == "7.13" else ("gfx1150", "gfx1151")
    with making(folder, f"the stand-in pip SDK {release}") as draft:
        standin_sdk.pack(tree, draft, version, "gfx1151", devices)
        standin_sdk.pack_torch_devices(draft, f"2.11.0+{suffix}", version, devices)
        torch, vision, triton = (
            write.unpack(next(base.glob(f"{name}-*.whl")), draft / "scratch" / name)
            for name in ("torch", "torchvision", "triton_rocm")
        )
        needs, extras = standin_sdk.torch_needs(version, devices)
        standin_sdk.adapt_torch(torch, vision, _SUFFIX, version, suffix, needs, extras)
        write.repack(torch, draft, "torch", f"2.11.0+{suffix}", compress=False)
        write.repack(vision, draft, "torchvision", f"0.26.0+{suffix}", compress=False)
        write.repack(triton, draft, "triton", f"3.6.0+{suffix}", compress=False)
        write.make(draft, "cmake", "3.25.0", summary="A decoy")
        files.remove(draft / "scratch")
        write_pages(draft)
    return folder


def torch_wheel(python: Python) -> Path:
    return next(like_pytorchs(python).glob("torch-*.whl"))


def decoys() -> Path:
    """A second index, with empty packages under the vendors' names, as the public one has."""
    folder = INDEXES / "decoys"
    if not folder.exists():
        with making(folder, "the decoys") as draft:
            for name in ("rocm", "rocm-sdk-core", "rocm-sdk-devel", "rocm-sdk-libraries-gfx1151"):
                for version in ("7.13.0", "7.14.0", "99"):
                    write.make(draft, name, version, summary="A decoy")
            write_pages(draft)
    return folder


def _digest(python: Python, pattern: str) -> str:
    """Of the code that makes a stand-in."""
    found = sorted(Path(__file__).parent.glob(pattern))
    sources = [file for path in found for file in (path, *sorted(path.rglob("*.py")))]
    return files.digest([python.version, *(files.sha256(f) for f in sources if f.is_file())])


def unpack_public(python: Python, scratch: Path) -> list[Path]:
    """The public torch, torchvision and Triton, each unpacked in a folder of its own."""
    supply = Supply(Task(), Settings(cache_dir=CACHE), files.fresh(scratch))
    found = pins.from_pylock(supply.uv.resolve(python, _PUBLIC, ["--no-deps"]), python.version)
    return [write.unpack(supply.wheel(pin, python), scratch / pin.name) for pin in found]


def write_pages(folder: Path) -> None:
    """Index the files in `folder`. Like the vendors, give no hash for Triton or the SDK's sdist."""
    hashes = {file.name: files.sha256(file) for file in folder.iterdir() if file.is_file()}
    for page, text in simple_index.pages(hashes).items():
        unhashed = re.fullmatch(r"simple/(triton.*|rocm)/index.html", page)
        files.write(folder / page, re.sub(r"#sha256=\w+", "", text) if unhashed else text)


class _Handler(SimpleHTTPRequestHandler):
    def send_error(self, code: int, message: str | None = None, explain: str | None = None) -> None:
        # PyTorch's index answers 403 for what it hasn't.
        super().send_error(code if self.path.startswith("/decoys/") else HTTPStatus.FORBIDDEN)

    def log_message(self, format: str, *args: object) -> None:
        pass


@contextlib.contextmanager
def serving() -> Iterator[str]:
    """Serve all the indexes, and yield their address. The port is kept, since locks name it."""
    handler = functools.partial(_Handler, directory=str(INDEXES))
    remembered = HOME / "port"
    try:
        server = ThreadingHTTPServer(("127.0.0.1", int(remembered.read_text())), handler)
    except OSError:
        server = ThreadingHTTPServer(("127.0.0.1", 0), handler)
    if not remembered.exists():
        remembered.write_text(str(server.server_port))
    threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
    try:
        yield f"http://127.0.0.1:{server.server_port}"
    finally:
        server.shutdown()
        server.server_close()
