"""A stand-in for a vendor's index: its files, and a server for them on loopback."""

import contextlib
import functools
import re
import threading
from collections.abc import Iterator, Mapping
from http import HTTPStatus
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from rehearsal.places import CACHE, HOME, making
from rehearsal.standins import amd_layout, pip_sdk, rocm_torch
from rocmbuild import files
from rocmbuild.packages import pins
from rocmbuild.packages.fetcher import Fetcher
from rocmbuild.packages.uv import Python
from rocmbuild.process import Task
from rocmbuild.settings import Settings
from rocmbuild.wheelhouse import edit
from rocmbuild.wheels import write

INDEXES = HOME / "indexes"
# For each torch series, the public torch, torchvision and Triton that the stand-ins are made from.
TORCHES = {
    "2.11": ("2.11.0", "0.26.0", "3.6.0"),
    "2.12": ("2.12.1", "0.27.1", "3.7.1"),
    "2.13": ("2.13.0", "0.28.0", "3.7.1"),
    "2.14": ("2.14.1", "0.29.1", "3.8.0"),
}
# The Triton that every torch of one of AMD's releases requires.
SDKS = {"7.13": "3.6.0", "7.14": "3.7.1", "10.0": "3.8.0", "10.1": "3.8.0", "10.2": "3.9.0"}
_SUFFIX = "rocm7.2.standin"


def for_rocm(release: str, python: Python, series: str) -> Path:
    """Return the index of a ROCm release. It has that torch series, and any made earlier."""
    return like_pytorchs(python, series) if release == "7.2" else like_amds(release, python, series)


def like_pytorchs(python: Python, series: str) -> Path:
    """torch, torchvision and triton-rocm for ROCm 7.2, as on PyTorch's own index."""
    folder = INDEXES / f"rocm7.2-{_digest(python, 'nvidia_libraries.py', 'rocm_torch.py')}"
    versions = dict(zip(("torch", "torchvision", "triton"), TORCHES[series], strict=True))
    if not _has(folder, series):
        with _adding(folder, series, f"the stand-in torch {series}") as draft:
            torch, vision, triton = unpack_public(python, draft / "scratch", versions)
            libraries = [*vision.glob("torchvision/_C*.so")]
            rocm_torch.convert(torch, draft / "scratch/hipify", libraries)
            rocm_torch.relabel(torch, vision, _SUFFIX, [f"triton-rocm=={versions['triton']}"])
            for name, site in (("torch", torch), ("torchvision", vision)):
                write.repack(site, draft, name, f"{versions[name]}+{_SUFFIX}", compress=False)
            write.repack(triton, draft, "triton-rocm", versions["triton"], compress=False)
    return folder


def like_amds(release: str, python: Python, series: str) -> Path:
    """The pip SDK and its torch: 7.13 as on AMD's index for gfx1151, later ones multi-arch."""
    base, tree = like_pytorchs(python, series), amd_layout.make(release)
    key = files.digest([base.name, tree.name, _digest(python, "rocm_sdist", "pip_sdk.py")])
    folder, sdk = INDEXES / f"rocm{release}-{key}", f"{release}.0"
    if _has(folder, series):
        return folder
    devices = () if release == "7.13" else ("gfx1150", "gfx1151")
    versions = dict(zip(("torch", "torchvision"), TORCHES[series], strict=False))
    with _adding(folder, series, f"the stand-in pip SDK {release} with torch {series}") as draft:
        if not folder.exists():
            pip_sdk.pack(tree, draft, sdk, "gfx1151", devices)
        (triton,) = unpack_public(python, draft / "scratch", {"triton": SDKS[release]})
        torch, vision = (
            write.unpack(next(base.glob(f"{name}-{version}+*.whl")), draft / "scratch" / name)
            for name, version in versions.items()
        )
        suffix = pip_sdk.adapt_torch(torch, vision, _SUFFIX, sdk, SDKS[release], devices)
        for name, site in (("torch", torch), ("torchvision", vision)):
            write.repack(site, draft, name, f"{versions[name]}+{suffix}", compress=False)
            pip_sdk.pack_devices(draft, name, f"{versions[name]}+{suffix}", sdk, devices)
        write.repack(triton, draft, "triton", f"{SDKS[release]}+{suffix}", compress=False)
    return folder


def torch_wheels(python: Python, series: str) -> dict[str, Path]:
    """Return the stand-in torch of `series`, and of each other series that has been made."""
    folder = like_pytorchs(python, series)
    made = (one for one in TORCHES if _has(folder, one))
    return {one: next(folder.glob(f"torch-{one}.*.whl")) for one in made}


def _has(index: Path, series: str) -> bool:
    return (index / "made" / series).exists()


@contextlib.contextmanager
def _adding(index: Path, series: str, what: str) -> Iterator[Path]:
    """Yield a folder whose files are then moved into `index`."""
    addition = index.with_name(f"{index.name}-{series}")
    files.remove(addition)
    with making(addition, what) as draft:
        yield draft
        # The real indexes have old copies of common packages, which must never win.
        write.make(draft, "cmake", "3.25.0", summary="A decoy")
        files.remove(draft / "scratch")
    index.mkdir(exist_ok=True)
    for file in addition.iterdir():
        if not (index / file.name).exists():  # Locks hold the hashes of those that are there.
            file.rename(index / file.name)
    files.remove(addition)
    write_pages(index)
    files.write(index / "made" / series, "")


def decoys() -> Path:
    """A second index, with empty packages under the vendors' names, as the public one has."""
    folder = INDEXES / "decoys"
    if not folder.exists():
        with making(folder, "the decoys") as draft:
            for name in ("rocm", "rocm-sdk-core", "rocm-sdk-devel", "rocm-sdk-libraries-gfx1151"):
                for version in (*(f"{release}.0" for release in SDKS), "99"):
                    write.make(draft, name, version, summary="A decoy")
            write_pages(draft)
    return folder


def _digest(python: Python, *names: str) -> str:
    """Return a hash of the files and folders that make a stand-in."""
    found = [Path(__file__).with_name(name).resolve(strict=True) for name in names]
    sources = [file for path in found for file in (path, *sorted(path.rglob("*.py")))]
    return files.digest([python.version, *(files.sha256(f) for f in sources if f.is_file())])


def unpack_public(python: Python, scratch: Path, versions: Mapping[str, str]) -> list[Path]:
    """Unpack each of these public packages in a folder of its own."""
    fetcher = Fetcher(Task(), Settings(cache_dir=CACHE), files.fresh(scratch))
    wanted = [f"{name}=={version}" for name, version in versions.items()]
    found = pins.from_pylock(fetcher.uv.resolve(python, wanted, ["--no-deps"]), python.version)
    return [write.unpack(fetcher.wheel(pin, python), scratch / pin.name) for pin in found]


def write_pages(folder: Path) -> None:
    """Index the files in `folder`. Like the vendors, give no hash for Triton or the SDK's sdist."""
    hashes = {file.name: files.sha256(file) for file in folder.iterdir() if file.is_file()}
    for page, text in edit.index_pages(hashes).items():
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
