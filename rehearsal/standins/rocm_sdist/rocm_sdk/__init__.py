"""A stand-in for AMD's `rocm_sdk`: its command, and the preloading that torch asks of it."""

import ctypes
import json
import subprocess
import sys
from pathlib import Path

_SITE = Path(__file__).parent.parent


def initialize_process(preload_shortnames: list[str]) -> None:
    for name in preload_shortnames:
        found = sorted(_SITE.glob(f"_rocm_sdk_[cl]*/lib/lib{name}.so.*"))
        ctypes.CDLL(str(found[0]), mode=ctypes.RTLD_GLOBAL)


def main() -> None:
    root = _SITE / "_rocm_sdk_devel"
    if sys.argv[1:] == ["version"]:
        print(json.loads(Path(__file__).with_name("about.json").read_text())["version"])
    elif sys.argv[1:] in (["init"], ["path", "--root"]):
        if (archive := _SITE / "rocm_sdk_devel/_devel.tar").exists():
            subprocess.run(["tar", "-xf", archive, "-C", _SITE], check=True)
            archive.unlink()  # As AMD's does.
        print(root)
    else:
        sys.exit("The stand-in knows only init, path --root and version.")
