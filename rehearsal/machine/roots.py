"""Debian roots, made with mmdebstrap and entered with bubblewrap."""

import os
import shlex
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rehearsal.places import HOME, say
from rocmbuild import files

TOOLS = ("ca-certificates", "ccache", "g++", "git")
# The Python that runs inside comes from the host, and needs SQLite.
_PLAIN = ("ca-certificates", "g++", "git", "libsqlite3-0")
_LINTERS = ("clang-format-22", "clang-tidy-22")
_FROM_SID = (*TOOLS, *_LINTERS, "amd-smi", "libamd-smi-dev", "libdrm-dev", "pkgconf")
# libhipsparselt-dev is left out: it is optional, and collides with hipBLASLt's files.
_FROM_EXPERIMENTAL = (
    *("hipcc", "libamdhip64-dev", "libhipblas-dev", "libhipblaslt-dev", "libhipcub-dev"),
    *("libhipfft-dev", "libhiprand-dev", "libhipsolver-dev", "libhipsolver-fortran-dev"),
    *("libhipsparse-dev", "libmiopen-dev", "librccl-dev", "librocblas-dev", "librocm-core-dev"),
    *("librocprim-dev", "librocrand-dev", "librocsolver-dev", "librocsparse-dev"),
    *("librocthrust-dev", "libroctx-dev", "librocm-smi-dev"),
)
# The emulated GPU is mounted over these two files, which a read-only root has to have already.
_MOUNT_POINTS = (
    '--customize-hook=cd "$1" && mkdir -p usr/share/libdrm'
    " && touch etc/ld.so.preload usr/share/libdrm/amdgpu.ids"
)
# These come from the root. Every other top folder is the host's, so that users' paths work.
_SYSTEM = ("usr", "etc", "var", "bin", "sbin", "lib", "lib64")
_NEVER = ("dev", "proc", "sys", "opt", "boot", "lib32", "libx32", "lost+found")
_HOST_FILES = ("/etc/ssl/certs", "/etc/resolv.conf", "/etc/hosts", "/etc/passwd", "/etc/group")


@dataclass(frozen=True)
class Root:
    folder: Path
    extra: tuple[str, ...] = ()
    """More arguments for bubblewrap."""

    def command(self, argv: Sequence[str | Path]) -> list[str]:
        """`argv`, to be run inside. The root itself is read-only."""
        words = ["bwrap", "--dev", "/dev", "--proc", "/proc", "--ro-bind", "/sys", "/sys"]
        for name in _SYSTEM:
            words += ["--ro-bind", str((self.folder / name).resolve()), f"/{name}"]
        for path in Path("/").iterdir():
            if path.is_dir() and path.name not in (*_SYSTEM, *_NEVER):
                words += ["--bind", str(path), str(path)]
        for name in _HOST_FILES:
            if Path(name).exists() and (self.folder / name[1:]).exists():
                words += ["--ro-bind", name, name]
        return [*words, "--bind", "/var/tmp", "/var/tmp", *self.extra, *map(str, argv)]


def with_rocm() -> Root:
    """Debian sid, with ROCm 7.2 from experimental under /usr."""
    return make("rocm", _FROM_SID, _FROM_EXPERIMENTAL)


def without_rocm() -> Root:
    """Only what docs/first-build.md asks for: no ccache, pkg-config or patch either."""
    return make("plain", _PLAIN)


def with_other_rocm() -> Root:
    """Debian sid with its own HIP, hipCUB and hipcc under /usr, which are too old for any stack."""
    return make("other-rocm", (*_PLAIN, "ccache", "hipcc", "libamdhip64-dev", "libhipcub-dev"))


def with_clang(major: int) -> Root:
    """A root from which a stand-in SDK takes its compiler. Only experimental has clang 24."""
    names = ("clang-{}", "clang-tools-{}", "libclang-rt-{}-dev", "lld-{}", "llvm-{}")
    packages = [name.format(major) for name in names]
    from_sid, from_experimental = (packages, []) if major < 24 else ([], packages)
    return make(f"clang-{major}", ["ca-certificates", *from_sid], from_experimental)


def make(name: str, from_sid: Sequence[str], from_experimental: Sequence[str] = ()) -> Root:
    key = files.digest([from_sid, from_experimental, _MOUNT_POINTS])
    folder = HOME / "roots" / f"{name}-{key}"
    if folder.exists():
        return Root(folder)
    say(f"making the {name} root; its log is {folder}.log")
    folder.parent.mkdir(parents=True, exist_ok=True)
    draft, sudo = f"{folder}.draft", ["sudo", "--preserve-env"] if os.geteuid() else []
    options = [f"--include={','.join(from_sid)}", *map("--aptopt={}".format, _host_apt_options())]
    options.append(_MOUNT_POINTS)
    if from_experimental:
        sources = '"$1/etc/apt/sources.list"'
        install = (
            f"install -y --no-install-recommends -t experimental {shlex.join(from_experimental)}"
        )
        options += [
            f"--customize-hook=sed -i 'p; s/ sid / experimental /' {sources}",
            f'--customize-hook=chroot "$1" apt-get update && chroot "$1" apt-get {install}',
        ]
    subprocess.run([*sudo, "rm", "-rf", "--one-file-system", draft], check=True)
    with Path(f"{folder}.log").open("w") as log:
        command = [*sudo, "mmdebstrap", "--variant=apt", *options, "sid", draft, *_host_mirror()]
        if subprocess.run(command, stdout=log, stderr=log).returncode:
            raise SystemExit(f"mmdebstrap failed: see {log.name}")
    subprocess.run([*sudo, "mv", draft, folder], check=True)
    return Root(folder)


def _host_mirror() -> list[str]:
    """The host's own Debian mirror. With none, mmdebstrap takes its default."""
    query = ["apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian"]
    return subprocess.run(query, capture_output=True, text=True).stdout.split()[:1]


def _host_apt_options() -> list[str]:
    """A mirror that is a snapshot, or lies behind a proxy, needs these inside too."""
    keys = ("Check-Valid-Until", "Check-Date", "http::Proxy", "https::Proxy")
    query = ["apt-config", "dump", *(f"Acquire::{key}" for key in keys)]
    return subprocess.check_output(query, text=True).splitlines()
