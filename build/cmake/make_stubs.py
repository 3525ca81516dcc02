"""Run before a link: `make_stubs.py LISTING NM COMPILER OBJECT...` writes LISTING.o.

Each line of LISTING has a source that was left out, a tab and the reason. The objects still call
some functions of those sources. Each such function becomes one that throws the reason, so that the
module loads and its ops stay registered.
"""

import json
import re
import subprocess
import sys
from pathlib import Path

_LIBRARIES = ("at", "c10", "torch")


def undefined_symbols(nm: str, objects: list[str]) -> list[str]:
    table = subprocess.check_output([nm, "--portability", "--extern-only", *objects], text=True)
    symbols = re.findall(r"(?m)^(_Z\w+) (\w)", table)
    defined = {name for name, kind in symbols if kind != "U"}
    return sorted({name for name, _ in symbols} - defined)


def function_name(symbol: str) -> str | None:
    """Return a mangled function's plain name, unless the function is std's or torch's."""
    rest, names = re.sub(r"^_Z(NK?)?", "", symbol), list[str]()
    while (length := re.match(r"\d+", rest)) and (symbol.startswith("_ZN") or not names):
        end = length.end() + int(length[0])
        names.append(rest[length.end() : end])
        rest = rest[end:]
    return names[-1] if names and names[0] not in _LIBRARIES else None


def main(listing: str, nm: str, compiler: str, *objects: str) -> int:
    reasons: dict[str, str] = {}
    for line in Path(listing).read_text().splitlines():
        source, reason = line.split("\t")
        # A definition, also one by a macro, starts in the first column. A call doesn't.
        starts = re.findall(r"(?m)^\w.*", Path(source).read_text(errors="replace"))
        reasons |= dict.fromkeys(re.findall(r"\w+", "\n".join(starts)), reason)
    lines = ["#include <stdexcept>"]
    for symbol in undefined_symbols(nm, list(objects)):
        if (name := function_name(symbol)) and name in reasons:
            message = json.dumps(f"{name} can't run. {reasons[name]}")
            lines.append(f'extern "C" void {symbol}() {{ throw std::runtime_error({message}); }}')
    code, text, made = Path(f"{listing}.cpp"), "\n".join(lines) + "\n", Path(f"{listing}.o")
    if made.exists() and code.read_text() == text:
        return 0
    made.unlink(missing_ok=True)
    code.write_text(text)
    return subprocess.call([compiler, "-fPIC", "-c", code.name, "-o", made.name], cwd=code.parent)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
