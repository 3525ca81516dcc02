"""Change a tiny vLLM at random, and compare each rebuild with a first build.

This runs tests/compile/test_random_changes.py for much longer than `scripts/test` does, with and
without ccache. Further arguments go to pytest.
"""

import argparse
import os

from rehearsal.places import CHECKOUT


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seeds", nargs="+", type=int, default=range(1, 9), help="default: 1 to 8")
    parser.add_argument("--changes", type=int, default=40, help="for each seed; default: 40")


def run(options: argparse.Namespace) -> None:
    seeds, test = " ".join(map(str, options.seeds)), str(CHECKOUT / "scripts/test")
    env = os.environ | {"REBUILD_SEEDS": seeds, "REBUILD_CHANGES": str(options.changes)}
    del env["PYTHONPATH"]  # scripts/rehearse set it for this process alone.
    os.execve(test, [test, "tests/compile/test_random_changes.py", "-rP", *options.more], env)
