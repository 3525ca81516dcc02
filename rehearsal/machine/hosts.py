"""The kinds of machine that users build on, each as a root."""

import subprocess
from dataclasses import replace

from rehearsal.machine import roots
from rehearsal.machine.roots import Root
from rehearsal.places import HOME
from rehearsal.standins import amd_layout
from rocmbuild import files

# Each host, and the stand-in index of its ROCm. None stands for the source's default pip SDK.
INDEXES = {
    "debian": "7.2",
    "opt-rocm": "7.2",
    "core-7.13": None,
    "no-rocm": None,
    "other-rocm": None,
}


def make(name: str) -> Root:
    if name == "debian":
        return roots.with_rocm()
    if name == "other-rocm":
        return roots.with_other_rocm()
    plain = roots.without_rocm()
    if name == "no-rocm":
        return plain
    tree = amd_layout.make("7.13" if name == "core-7.13" else "7.2")
    if name == "core-7.13":
        files.write(HOME / "version-7.13", "7.13.0\n")
        version = ("--ro-bind", str(HOME / "version-7.13"), "/opt/rocm/core-7.13/.info/version")
        return replace(plain, extra=("--ro-bind", str(tree), "/opt/rocm/core-7.13", *version))
    mounts = ("--ro-bind", str(tree), "/opt/rocm-7.2.4", "--symlink", "rocm-7.2.4", "/opt/rocm")
    # AMD's packages register their libraries with the loader.
    cache = HOME / "ld.so.cache"
    register = ["/usr/sbin/ldconfig", "-X", "-C", str(cache), "/opt/rocm/lib"]
    register.append("/opt/rocm/lib/rocm_sysdeps/lib")
    subprocess.run(replace(plain, extra=mounts).command(register), check=True)
    return replace(plain, extra=(*mounts, "--ro-bind", str(cache), "/etc/ld.so.cache"))
