"""Show the places in a vLLM source that have to be read before its unreachable kernels are omitted.

Each place is printed as its line for build/catalogue/omissions.toml. docs/dev/kernels.md says
what to look for. The exit code is 1 if there is something to read.
"""

import argparse
import json
import sys
from pathlib import Path

from rocmbuild.kernels import omissions, reach


def main() -> int:
    parser = argparse.ArgumentParser("scripts/review-omissions", description=__doc__)
    parser.add_argument("tree", type=Path, help="an unpacked vLLM source")
    parser.add_argument(
        "names", nargs="*", help="default: the omissions whose files the source has"
    )
    options = parser.parse_args()
    if not (options.tree / "csrc").is_dir():
        parser.error(f"{options.tree} has no csrc folder")
    known = omissions.omissions()
    names = [f"{name.removesuffix('.patch')}.patch" for name in options.names]
    if unknown := sorted({*names} - known.keys()):
        parser.error(f"there is no omission {', '.join(unknown)}; there are {', '.join(known)}")
    code, source = 0, reach.Code(options.tree)
    for name in names or [n for n in known if omissions.has_its_files(known[n], options.tree)]:
        omission = known[name]
        seen = source.places(omission.word, omission.names)
        if not (changed := omissions.unreviewed(omission, seen)):
            print(f"# {name}: every place is known.")
            continue
        code = 1
        print(f'["{name}".places]')
        for place in changed:
            if place in seen:
                print(f'"{place}" = {json.dumps([*omission.places.get(place, ()), seen[place]])}')
            else:
                print(f"# {place} is gone.")
    return code


if __name__ == "__main__":
    sys.exit(main())
