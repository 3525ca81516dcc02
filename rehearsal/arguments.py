"""Types of command-line arguments that several scenarios have."""

import argparse
from collections.abc import Callable, Collection


def one_of(names: Collection[str]) -> Callable[[str], str]:
    """Return a `type` that works like `choices`, which in Python 3.11 refuses an empty list."""

    def checked(name: str) -> str:
        if name not in names:
            raise argparse.ArgumentTypeError(f"{name} is none of {', '.join(names)}")
        return name

    return checked
