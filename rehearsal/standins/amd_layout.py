"""Debian's ROCm, moved into AMD's layout, so that it works from any folder of a root with no ROCm.

The headers, the HIP run time and amdsmi are the real ones of ROCm 7.2. The compiler is Debian's
build of the clang release that AMD ships. The maths libraries, gigabytes of GPU code that nothing
here could run, are stand-ins that export the same names.
"""

import os
import re
import shutil
import subprocess
from pathlib import Path

from packaging.version import Version

from rehearsal.machine import roots
from rehearsal.places import HOME, making
from rocmbuild import files

_LIB = "usr/lib/x86_64-linux-gnu"
_PACKAGES = re.compile(r"(lib(amd|hip|hsa|miopen|rccl|roc|e-smi|origami)|hipcc).*(?<!-data)")
_REAL = re.compile(r"lib(amdhip64|amd_smi|amd_comgr|e_smi|hsa|hiprtc|rocm|roctx)")
_TOOLS = ("clang", "clang-linker-wrapper", "clang-offload-bundler", "lld", "llvm-objcopy")
_MORE_TOOLS = ("llvm-offload-binary", "llvm-ar", "llvm-ranlib", "llvm-strip", "amdgpu-arch")
_SEARCHED = ("lib", "lib/llvm/lib", "lib/rocm_sysdeps/lib")
# The first ROCm release with each release of clang.
_CLANGS = {"7.2": 22, "7.13": 23, "10.1": 24}
# AMD compiles these defaults into its clang.
_DEFAULTS = "-fuse-ld=lld\n--rtlib=compiler-rt\n--unwindlib=libgcc\n"


def make(release: str) -> Path:
    """Return a tree that has the compiler of that ROCm release."""
    major = max(clang for first, clang in _CLANGS.items() if Version(first) <= Version(release))
    rocm, plain = roots.with_rocm().folder, roots.without_rocm().folder
    clang = rocm if major == _CLANGS["7.2"] else roots.with_clang(major).folder
    tree = (
        HOME / f"amd-layout-{files.digest([rocm.name, clang.name, files.sha256(Path(__file__))])}"
    )
    if not tree.exists():
        with making(tree, f"a ROCm in AMD's layout, with clang {major}") as draft:
            _copy_packages(rocm, draft)
            _copy_compiler(clang, rocm, draft)
            smi = shutil.copytree(rocm / "usr/share/amd_smi", draft / "share/amd_smi")
            library = next(p for p in draft.glob("lib/libamd_smi.so.*") if not p.is_symlink())
            shutil.copy(library, smi / "amdsmi/libamd_smi_python.so")
            _make_relocatable((rocm, clang), plain, draft)
            files.write(draft / ".info/version", "7.2.4\n")
    return tree


def _copy_packages(root: Path, tree: Path) -> None:
    for listing in (root / "var/lib/dpkg/info").glob("*.list"):
        if not _PACKAGES.fullmatch(listing.stem.partition(":")[0]):
            continue
        for line in listing.read_text().splitlines():
            source, name = root / line[1:], line.replace(f"/{_LIB}/", "/usr/lib/")[len("/usr/") :]
            wanted = r"(bin|include|lib/cmake|share/(cmake|hip))/.*|lib/lib[^/]*"
            if not (re.fullmatch(wanted, name) and source.is_file()):
                continue
            target = tree / name
            target.parent.mkdir(parents=True, exist_ok=True)
            if re.fullmatch(r"lib/lib.*\.so.*", name):
                _copy_library(source, target)
            elif name.startswith("lib/cmake/"):
                target.write_text(_one_folder_less(source.read_text()))
            else:
                shutil.copy(source, target)


def _copy_library(source: Path, target: Path) -> None:
    """As in AMD's wheels, the file bears the name by which it is loaded. The others are links."""
    soname = _output("patchelf", "--print-soname", source.resolve())[0]
    if target.name != soname:
        target.symlink_to(soname)
    elif _REAL.match(soname):
        shutil.copy(source, target)
    else:
        names = _output("nm", "-D", "--defined-only", "--without-symbol-versions", "-j", source)
        public = sorted({name for name in names if re.fullmatch(r"[a-z]\w*", name)})
        code = "".join(f".globl {name}\n.type {name},@function\n{name}: ud2\n" for name in public)
        command = ["gcc", "-shared", "-xassembler", "-", f"-Wl,-soname,{soname},-znoexecstack"]
        subprocess.run([*command, "-o", target], input=code, text=True, check=True)


def _one_folder_less(cmake: str) -> str:
    """These files find their prefix by counting folders, and lib/ no longer has one inside."""
    cmake = cmake.replace("lib/x86_64-linux-gnu", "lib")
    cmake = re.sub(r'/\.\./(\.\./\.\./\.\./(?:\.\./)?" ABSOLUTE)', r"/\1", cmake)
    return re.sub(r'(get_filename_component\((\w+) "\$\{\2\}" PATH\)\n)(\1{3})', r"\3", cmake)


def _copy_compiler(root: Path, rocm: Path, tree: Path) -> None:
    (old,) = root.glob("usr/lib/llvm-*")
    llvm = tree / "lib/llvm"
    (llvm / "bin").mkdir(parents=True)
    aliases = {"clang++": "clang", "ld.lld": "lld"}
    for name in (*_TOOLS, *_MORE_TOOLS, *aliases):
        shutil.copy(old / "bin" / aliases.get(name, name), llvm / "bin" / name)
    (resources,) = old.glob("lib/clang/*")
    inside = llvm / resources.relative_to(old)
    shutil.copytree(resources / "include", inside / "include")
    only_builtins = shutil.ignore_patterns(
        "*san*", "*fuzz*", "*xray*", "*prof*", "*orc*", "*scudo*"
    )
    shutil.copytree(resources / "lib", inside / "lib", ignore=only_builtins)
    (llvm / "bin/clang++.cfg").write_text(_DEFAULTS)
    # HIP 7.2's headers call functions of its device libraries that only its own clang declares.
    (own,) = rocm.glob("usr/lib/llvm-*/lib/clang/*")
    shutil.copytree(own / "amdgcn", llvm / "amdgcn")
    shutil.copy(own / "include/__clang_hip_libdevice_declares.h", inside / "include")
    (tree / "llvm").symlink_to("lib/llvm")
    (tree / "amdgcn").symlink_to("lib/llvm/amdgcn")


def _make_relocatable(sources: tuple[Path, ...], plain: Path, tree: Path) -> None:
    """Bring along each library that a plain root lacks, and have every file find it from itself."""
    candidates = (*tree.glob("bin/*"), *tree.glob("lib/llvm/bin/*"), *tree.rglob("lib*.so*"))
    waiting = [path for path in candidates if not path.is_symlink()]
    while waiting:
        file = waiting.pop()
        with file.open("rb") as stream:
            if stream.read(4) != b"\x7fELF":
                continue
        for name in _output("patchelf", "--print-needed", file):
            if not any((f / name).exists() for f in (plain / _LIB, *map(tree.joinpath, _SEARCHED))):
                folder = tree / _SEARCHED[1 if re.match("lib(LLVM|clang)", name) else 2]
                folder.mkdir(parents=True, exist_ok=True)
                library = next(filter(Path.exists, (root / _LIB / name for root in sources)))
                waiting.append(Path(shutil.copy(library, folder)))
        places = (f"$ORIGIN/{os.path.relpath(tree / name, file.parent)}" for name in _SEARCHED)
        _output("patchelf", "--set-rpath", ":".join(places), file)


def _output(*command: str | Path) -> list[str]:
    return subprocess.check_output(command, text=True).split()
