"""Source trees: unpacking, listing, fingerprinting, and copying only what changed."""

import filecmp
import hashlib
import os
import re
import shutil
import tarfile
from collections.abc import Collection, Iterator
from pathlib import Path

from rocmbuild import files
from rocmbuild.errors import FetchError

# What builds and tools leave in a checkout.
_LEFTOVER_NAMES = re.compile(r"\.git|__pycache__|.*\.(egg-info|so|swp)|\..*_cache")
_LEFTOVER_PATHS = {
    *("build", "dist", ".deps", "wheelhouse", "compile_commands.json", "rust/target"),
    *("vllm/_version.py", "vllm/third_party/triton_kernels"),
}


def unpack(archive: Path, target: Path) -> None:
    """Make `target` the one folder that the tar file `archive` holds."""
    holder = files.fresh(target.with_name(f".{target.name}.unpacking"))
    try:
        with tarfile.open(archive) as tar:
            for member in tar:
                _extract(tar, member, holder)
        (top,) = holder.iterdir()
    except (tarfile.TarError, ValueError, KeyError, EOFError) as error:
        raise FetchError(
            f"{archive.name} can't be unpacked: {error}.", "Check its source."
        ) from None
    files.remove(target)
    top.rename(target)
    holder.rmdir()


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


def sources_in(folder: Path, skip: Collection[Path] = ()) -> list[Path]:
    """The files of a checkout, relative to it, without leftovers, venvs and the `skip` folders."""

    skipped = set(map(str, skip))

    def walk(prefix: str) -> Iterator[Path]:
        for entry in sorted(os.scandir(folder / prefix), key=lambda entry: entry.name):
            relative = prefix + entry.name
            left_over = relative in _LEFTOVER_PATHS or _LEFTOVER_NAMES.fullmatch(entry.name)
            if left_over or entry.path in skipped:
                continue
            if entry.is_symlink() or entry.is_file():
                yield Path(relative)
            elif entry.is_dir() and not Path(entry, "pyvenv.cfg").exists():
                yield from walk(f"{relative}/")

    return list(walk(""))


def fingerprint(folder: Path, names: Collection[Path]) -> str:
    digest = hashlib.sha256()
    for name in names:
        path = folder / name
        content = files.sha256(path) if path.is_file() else str(path.readlink())
        digest.update(os.fsencode(f"{name}\0{content}\0"))
    return digest.hexdigest()[:16]


def stamp_each(folder: Path) -> dict[str, str]:
    return {name: files.stamp(f"{folder}/{name}") for name in files.below(folder)}


def stamps(folder: Path) -> str:
    """Tells cheaply whether anything below `folder` has changed."""
    return files.digest(sorted(f"{folder}/{name} {s}" for name, s in stamp_each(folder).items()))


def mirror(source: Path, target: Path, names: Collection[Path]) -> None:
    """Make `target` hold just `names` from `source`. A file that is the same keeps its time, so
    that Ninja doesn't compile it again."""
    parents = {
        parent for folder in {n.parent for n in names} for parent in (folder, *folder.parents)
    }
    wanted = {f"{target}/{name}" for name in (*names, *parents)}
    for parent, folders, others in os.walk(target):
        for name in (*folders, *others):
            if f"{parent}/{name}" not in wanted:
                files.remove(Path(parent, name))
    _, different, missing = filecmp.cmpfiles(source, target, map(str, names), shallow=False)
    for name in (*different, *missing):
        files.remove(target / name)
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source / name, target / name, follow_symlinks=False)
