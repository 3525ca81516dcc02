"""A tiny vLLM, its patches and its toolchain, and the random changes that are made to them.

Values come from a short range, so that earlier states come back and the caches are tempted.
"""

import difflib
import os
import re
import shutil
import subprocess
import time

from rocmbuild import files
from tests import world as worlds

HOURS = 2 * 3600 * 10**9
# Each of these places is searched for headers, the earlier ones first.
HEADER_FOLDERS = ("project/csrc", "project/early", "project/late", "rocm/include")
_FIRST = """#include "base.h"
#include <sdk.h>
#include <deep/part.h>
#define NAMED <named.h>
#include NAMED
#if __has_include("maybe.h")
#include "maybe.h"
#else
constexpr long kMaybe = 0;
#endif
#if __has_include("made.h")
#include "made.h"
#else
constexpr long kMade = 0;
#endif
long more();
extern "C" long linked();
long answer() {
  return kBase + kSdk + kPart + kNamed + kMaybe + kMade + LEVEL + linked() + more() + 0;
}
"""
_CMAKE = """
set(LEVEL 0 CACHE STRING "A default, which CMake's cache would keep")
add_compile_definitions(LEVEL=${LEVEL})
include_directories(early late "${CMAKE_BINARY_DIR}/made")
include_directories(SYSTEM "$ENV{ROCM_PATH}/include")
include("$ENV{ROCM_PATH}/lib/cmake/hip/hip-config.cmake")
link_libraries("$ENV{ROCM_PATH}/lib/liblinked.a")
install(FILES "$ENV{TRITON_KERNELS_SRC_DIR}/__init__.py" DESTINATION vllm/third_party/kernels)
"""
# Lines that a build script may gain and lose. Each makes the build read a file in its own way.
_CMAKE_LINES = (
    "configure_file(csrc/made.in made/made.h)",
    "file(SHA1 ${CMAKE_SOURCE_DIR}/csrc/third.cu sum)"
    "\nadd_link_options(LINKER:--build-id=0x${sum})",
    'file(MD5 ${CMAKE_SOURCE_DIR}/vllm/extra.py sum)\nadd_compile_definitions(SUM="${sum}")'
    "\nadd_link_options(LINKER:-soname,${sum})",
    "execute_process(COMMAND ${Python_EXECUTABLE} ${CMAKE_SOURCE_DIR}/cmake/generate.py)",
    "install(FILES csrc/third.cu DESTINATION vllm)",
    "install(FILES ${CMAKE_BINARY_DIR}/csrc/second.hip DESTINATION vllm)",
    "file(GLOB found csrc/*.cc)\nadd_library(globbed OBJECT csrc/empty.cpp ${found})"
    "\nset_property(TARGET globbed PROPERTY POSITION_INDEPENDENT_CODE ON)\nlink_libraries(globbed)",
    "add_compile_options(-O1)",
    'if(EXISTS "$ENV{ROCM_PATH}/share/feature")\nadd_compile_options(-O0)\nendif()',
)
_SETUP_LINES = (
    'Path("vllm/made.py").write_text(Path("vllm/extra.py").read_text().upper())',
    'Path("vllm/made.py").write_text(repr(Path("csrc/second.cu").read_text()))',
    'Path("vllm/extra.py").write_text("OVERWRITTEN = 1")',
    'subprocess.check_call([sys.executable, "cmake/describe.py"])',
)
_SCRIPTS = {
    "generate.py": "import pathlib\ntop = pathlib.Path(__file__).parent.parent\n"
    "made = top.parent / 'objects/made/made.h'\nmade.parent.mkdir(exist_ok=True)\n"
    "made.write_text('constexpr long kMade = %d;' % sum((top / 'csrc/third.cu').read_bytes()))\n",
    "describe.py": "open('vllm/described.py', 'w').write(open('vllm/extra.py').read())\n",
}
_CONSTANTS = {"base.h": "kBase", "sdk.h": "kSdk", "named.h": "kNamed", "maybe.h": "kMaybe"}


class Scene:
    """`home`/scene has all that a change can touch, so that a copy of it can be put back."""

    def __init__(self, user, random):
        self.user, self.random, self.top = user, random, user.home / "scene"
        self.project, self.rocm = self.top / "project", self.top / "rocm"
        shutil.copytree(worlds.TINY / "vllm", self.project)
        shutil.copytree(user.world / "rocm", self.rocm)
        self.flags, self.patches, self.from_git = set(), [], False
        self.kept = []
        """The work folders and caches that last from one change to the next."""
        texts = {
            "project/csrc/first.cu": _FIRST,
            "project/csrc/made.in": "constexpr long kMade = 1;\n",
            "project/csrc/empty.cpp": "",
            "project/csrc/blob.bin": "blob 0",
            "project/vllm/extra.py": "extra = 0\n",
            "project/vllm/data.json": "[0]\n",
            "project/late/named.h": "constexpr long kNamed = 0;\n",
            "rocm/include/sdk.h": "constexpr long kSdk = 0;\n",
            "rocm/include/deep/part.h": "constexpr long kPart = 0;\n",
            "kernels/__init__.py": "kernels = 0\n",
            **{f"project/cmake/{name}": text for name, text in _SCRIPTS.items()},
        }
        for name, text in texts.items():
            files.write(self.top / name, text)
        with (self.project / "csrc/second.cu").open("a") as file:
            file.write('asm(".section .rodata; .incbin \\"csrc/blob.bin\\"; .text");\n')
        self._replace("CMakeLists.txt", "\n# Like vLLM's", f"{_CMAKE}# More.\n\n# Like vLLM's")
        self._replace("setup.py", "\nversion = ", "\n# More.\nversion = ")
        self._replace("setup.py", "    packages=", "    include_package_data=True,\n    packages=")
        self.change_library()
        self.change_compiler()

    @property
    def words(self):
        source = f"file://{self.user.home}/repository@main" if self.from_git else self.project
        patches = [f"--patch={self.top / name}" for name in self.patches]
        upgrade = ["--upgrade-source"] * self.from_git
        return [f"--vllm={source}", f"--rocm={self.rocm}", *upgrade, *sorted(self.flags), *patches]

    def change(self):
        """Make one random change, and return its name."""
        kinds = [name for name in dir(self) if name.startswith("change_")]
        kind = self.random.choice(
            [*kinds, *["change_kernel", "change_header"] * 2, "change_module"]
        )
        return f"{kind}: {getattr(self, kind)()}"

    def commit(self):
        if self.from_git:
            repository = self.user.home / "repository"
            repository.mkdir(exist_ok=True)
            for entry in repository.iterdir():
                if entry.name != ".git":
                    files.remove(entry)
            shutil.copytree(
                self.project, repository, dirs_exist_ok=True, ignore_dangling_symlinks=True
            )
            for words in (
                ["init", "-q"],
                ["symbolic-ref", "HEAD", "refs/heads/main"],
                ["add", "."],
            ):
                worlds.git(repository, *words)
            worlds.git(repository, "commit", "-qm", "Change", "--allow-empty")

    def remember(self):
        files.remove(self.user.home / "good")
        shutil.copytree(self.top, self.user.home / "good", symlinks=True)
        self._good = set(self.flags), list(self.patches)

    def go_back(self):
        """Put the last state that built back, with the old times of its files."""
        files.remove(self.top)
        shutil.copytree(self.user.home / "good", self.top, symlinks=True)
        self.flags, self.patches = set(self._good[0]), list(self._good[1])
        return "the last state that built was put back"

    # The project.

    def change_kernel(self):
        name = self.random.choice(["first.cu", "second.cu", "third.cu", "made.in", "blob.bin"])
        return self._renumber(self.project / "csrc" / name)

    def change_module(self):
        return self._renumber(self.project / "vllm" / self.random.choice(["extra.py", "data.json"]))

    def change_header(self):
        """Write a header in any searched folder. That edits one, shadows one, or is shadowed."""
        name, constant = self.random.choice([*_CONSTANTS.items(), ("deep/part.h", "kPart")])
        folder = self.random.choice(HEADER_FOLDERS["/" in name :])
        return self._save(self.top / folder / name, f"constexpr long {constant} = {self._value};\n")

    def change_by_deleting_a_header(self):
        header = self.random.choice(self._headers())
        header.unlink()
        return header

    def change_by_moving_a_header(self):
        header = self.random.choice([one for one in self._headers() if one.name != "part.h"])
        target = self.top / self.random.choice(HEADER_FOLDERS) / header.name
        target.parent.mkdir(exist_ok=True)
        if target.resolve() != header.resolve():
            header.replace(target)
        return f"{header} to {target}"

    def change_a_folder_into_a_link(self):
        folder = self.project / self.random.choice(["early", "late"])
        elsewhere = self.top / f"linked-{folder.name}"
        if folder.is_symlink():
            folder.unlink()
            elsewhere.rename(folder)
        else:
            folder.mkdir(exist_ok=True)
            folder.rename(elsewhere)
            folder.symlink_to(self.random.choice([elsewhere, f"../{elsewhere.name}"]))
        return folder

    def change_which_files_there_are(self):
        name = self.random.choice(["vllm/new.py", "vllm/new.txt", "csrc/new.cc"])
        if (self.project / name).exists():
            (self.project / name).unlink()
            return f"{name} is deleted"
        return self._save(self.project / name, f"int added = {self._value};\n")

    def change_a_mode(self):
        file = self.project / "vllm" / self.random.choice(["extra.py", "data.json"])
        file.chmod(file.stat().st_mode ^ 0o111)
        return file

    def change_a_cmake_default(self):
        return self._replace("CMakeLists.txt", r"LEVEL \d CACHE", f"LEVEL {self._value} CACHE")

    def change_cmake(self):
        return self._toggle("CMakeLists.txt", self.random.choice(_CMAKE_LINES))

    def change_setup(self):
        return self._toggle("setup.py", self.random.choice(_SETUP_LINES))

    def change_triton_kernels(self):
        return self._renumber(self.top / "kernels/__init__.py")

    def change_into_an_error(self):
        return self._save(self.project / "csrc/third.cu", "long answer() { return no0; }\n")

    def change_the_kind_of_source(self):
        self.from_git = not self.from_git
        return "git" if self.from_git else "a folder"

    def change_a_flag(self):
        self.flags ^= {self.random.choice(["--debug", "--stock", "--arch=gfx1150"])}
        return self.flags

    # The patches.

    def change_a_patch(self):
        """Add, edit or drop a patch. One of them brings a header that the source may lean on."""
        name = self.random.choice(["bindings.patch", "header.patch"])
        if name in self.patches and self.random.random() < 0.5:
            self.patches.remove(name)
            return f"{name} is dropped"
        if name == "header.patch":
            header = self.random.choice(["named.h", "sdk.h"])
            new = [f"constexpr long {_CONSTANTS[header]} = {self._value};\n"]
            diff = difflib.unified_diff([], new, "/dev/null", f"b/csrc/{header}")
        else:
            old = (self.project / "csrc/bindings.cpp").read_text().splitlines(keepends=True)
            new = [line.replace("answer());", f"answer() + {self._value});") for line in old]
            diff = difflib.unified_diff(old, new, "a/csrc/bindings.cpp", "b/csrc/bindings.cpp")
        self.patches = self.random.sample(every := sorted({*self.patches, name}), len(every))
        return self._save(self.top / name, "".join(diff))

    # The toolchain.

    def change_compiler(self):
        """g++ is a script here. Like clang, it lets the device libraries into the code."""
        seed = f'$(read -r word <{self.rocm}/lib/llvm/amdgcn/bitcode/ocml.bc; echo "4$word")'
        options = f"-falign-functions={2 ** (self._value + 3)} -falign-loops={seed}"
        options += f" -Wl,--defsym=bitcode={seed}"
        self._save(self.top / "bin/g++", f'#!/bin/sh\nexec {shutil.which("g++")} "$@" {options}\n')
        (self.top / "bin/g++").chmod(0o755)

    def change_device_library(self):
        return self._save(self.rocm / "lib/llvm/amdgcn/bitcode/ocml.bc", f"{self._value}\n")

    def change_library(self):
        code, made = f"long linked() {{ return {self._value}; }}", self.user.home / "linked.o"
        subprocess.run(["gcc", "-c", "-xc", "-", "-o", made], input=code.encode(), check=True)
        subprocess.run(["ar", "rcD", self.rocm / "lib/liblinked.a", made], check=True)

    def change_rocms_cmake(self):
        text = f"add_link_options(LINKER:--defsym=sdk={self._value})\n"
        return self._save(self.rocm / "lib/cmake/hip/hip-config.cmake", text)

    def change_what_rocm_has(self):
        file = self.rocm / "share/feature"
        file.unlink() if file.exists() else file.touch()

    # The clock, and what lasts between builds.

    def change_clock(self):
        """After a step of the clock, what was made before it seems to be of another time."""
        step = self.random.choice([-HOURS, HOURS])
        pattern = self.random.choice(["**/*", "trees/*/objects/**/*", "trees/*/objects/**/*.o"])
        for path in (path for folder in self.kept for path in folder.glob(pattern)):
            if path.is_file() and not path.is_symlink() and path.stat().st_nlink == 1:
                os.utime(path, ns=(path.stat().st_mtime_ns + step,) * 2)
        return f"{step // 10**9} s for {pattern}, and {self.change_kernel()}"

    def change_what_was_made(self):
        pattern = self.random.choice(
            ["trees/*/objects/**/*.o", "trees/*/source/csrc/*", "out/source-*/vllm/csrc/*.cu"]
        )
        for folder in self.kept:
            for path in sorted(folder.glob(pattern))[:2]:
                files.write(path, "damaged")
        return f"{pattern} is damaged, and {self.change_kernel()}"

    @property
    def _value(self):
        return self.random.randrange(1, 4)

    def _headers(self):
        return [path for name in HEADER_FOLDERS for path in sorted((self.top / name).rglob("*.h"))]

    def _renumber(self, file):
        last_digit = r"\d(?=\D*$)"
        return self._save(file, re.sub(last_digit, str(self._value), file.read_text()))

    def _replace(self, name, pattern, new):
        file = self.project / name
        return self._save(file, re.sub(pattern, lambda _: new, file.read_text(), count=1))

    def _toggle(self, name, lines):
        text = (self.project / name).read_text()
        old, new = (
            (f"{lines}\n", "") if f"{lines}\n" in text else ("# More.\n", f"# More.\n{lines}\n")
        )
        self._save(self.project / name, text.replace(old, new))
        return f"{'with' if new else 'without'} {lines}"

    def _save(self, file, text):
        """Save in one of the ways of editors and tools, which leave different times behind."""
        file.parent.mkdir(parents=True, exist_ok=True)
        before = file.stat().st_mtime_ns if file.exists() else time.time_ns()
        way = self.random.choice(["now", "renamed", "its old time", "long ago"])
        files.write(file, text) if way == "renamed" else file.write_text(text)
        if moment := {"its old time": before, "long ago": 10**18}.get(way):
            os.utime(file, ns=(moment, moment))
        return f"{file.relative_to(self.top)} ({way})"
