"""Unpack, list, hash and copy source trees. File times play no part."""

import hashlib
import os
import re
import shutil
import stat
import tarfile
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from rocmbuild import files
from rocmbuild.errors import FetchError

Hashes = dict[str, str]
"""The hash of each file of a tree, by the file's relative path."""

# What builds and tools leave in a checkout.
_LEFTOVER_NAMES = re.compile(r"\.git|__pycache__|.*\.(egg-info|so|swp)|\..*_cache")
_LEFTOVER_PATHS = {
    *("build", "dist", ".deps", "wheelhouse", "compile_commands.json", "rust/target"),
    *("vllm/_version.py", "vllm/third_party/triton_kernels"),
}


def unpack(archive: Path, target: Path) -> None:
    """Unpack a tar file as the folder `target`. A single top folder in it is left out."""
    holder = files.fresh(target.with_name(f".{target.name}.unpacking"))
    try:
        with tarfile.open(archive) as tar:
            for member in tar:
                _extract(tar, member, holder)
    except (tarfile.TarError, ValueError, KeyError, EOFError) as error:
        files.remove(holder)
        raise FetchError(
            f"{archive.name} can't be unpacked: {error}.", "Check its source."
        ) from None
    tops = list(holder.iterdir())
    files.remove(target)
    (tops[0] if len(tops) == 1 and tops[0].is_dir() else holder).rename(target)
    files.remove(holder)


def sources_in(folder: Path, skip: Collection[Path] = ()) -> list[str]:
    """List the files of a checkout, without leftovers, venvs and the paths in `skip`.

    Links are followed. One that leads nowhere, or back to a folder above it, counts as a file.
    """
    skipped = {str(path.resolve()) for path in skip}

    def walk(prefix: str, above: tuple[str, ...]) -> Iterator[str]:
        for entry in sorted(os.scandir(above[-1]), key=lambda entry: entry.name):
            name = prefix + entry.name
            real = os.path.realpath(entry) if entry.is_symlink() else entry.path
            if name in _LEFTOVER_PATHS or _LEFTOVER_NAMES.fullmatch(entry.name) or real in skipped:
                continue
            if entry.is_symlink() and _is_dead_end(real, above):
                yield name
            elif entry.is_dir():
                if not Path(real, "pyvenv.cfg").exists():
                    yield from walk(f"{name}/", (*above, real))
            elif entry.is_file():
                yield name

    return list(walk("", (str(folder.resolve()),)))


def hashes(folder: Path, names: Iterable[str] | None = None) -> Hashes:
    """Hash the files `names`, by default all sources. Whether a file is executable counts too."""
    return {
        name: _hash(f"{folder}/{name}") for name in (sources_in(folder) if names is None else names)
    }


def mode_in(file_hash: str) -> str:
    """Return "link", "executable" or "plain" for a file's value in `hashes`."""
    return (
        "link" if file_hash.startswith("->") else "executable" if file_hash[-1] == "x" else "plain"
    )


def fingerprint(tree: Path | Hashes) -> str:
    """Return one hash for a whole tree."""
    listed = hashes(tree) if isinstance(tree, Path) else tree
    return hashlib.sha256(ascii(sorted(listed.items())).encode()).hexdigest()[:16]


def copy(source: Path, target: Path, names: Iterable[str] | None = None) -> None:
    """Copy the files `names`, by default all sources, over those in `target`.

    The copies are writable, whatever the originals are.
    """
    for name in sources_in(source) if names is None else names:
        original, made = source / name, target / name
        made.parent.mkdir(parents=True, exist_ok=True)
        made.unlink(missing_ok=True)
        if original.is_file():
            shutil.copyfile(original, made)
            made.chmod(0o755 if original.stat().st_mode & stat.S_IXUSR else 0o644)
        else:
            made.symlink_to(original.readlink())


def _extract(tar: tarfile.TarFile, member: tarfile.TarInfo, holder: Path) -> None:
    # Debian 12's Python 3.11.2 has no extraction filters.
    place = holder / member.name
    ends = [place, place.parent / member.linkname] if member.issym() else [place]
    if not all(end.resolve().is_relative_to(holder.resolve()) for end in ends):
        raise ValueError(f"{member.name} leads outside its folder")
    place.parent.mkdir(parents=True, exist_ok=True)
    if member.issym():
        place.symlink_to(member.linkname)
    elif content := tar.extractfile(member):
        with place.open("wb") as sink:
            shutil.copyfileobj(content, sink)
        place.chmod(0o755 if member.mode & 0o100 else 0o644)


def _is_dead_end(real: str, above: Iterable[str]) -> bool:
    return not os.path.exists(real) or any(Path(one).is_relative_to(real) for one in above)


def _hash(path: str) -> str:
    if not os.path.isfile(path):
        return f"-> {Path(path).readlink()}"
    with open(path, "rb") as stream:
        executable = os.fstat(stream.fileno()).st_mode & stat.S_IXUSR
        digest = hashlib.sha256()
        while block := stream.read(1 << 16):  # For small files, file_digest is slower.
            digest.update(block)
        return digest.hexdigest()[:32] + ("x" if executable else "")
