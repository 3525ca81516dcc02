"""A home folder and a server that one test after another uses, and the builds that were made there.

A work folder holds its own path and its indexes' addresses, so a copy is good only in the same
place. Putting a copy back costs a small part of a first build.
"""

import subprocess

from rocmbuild import files
from tests.server import Server

# All that the stages up to `vllm` leave in a place, and all that a whole build leaves.
COMPILED = ("home/work", "home/cache", "home/compiled", "uv")
BUILT = (*COMPILED, "home/wheelhouse")


class Place:
    def __init__(self, folder, world):
        self._folder, self._copies = folder, {}
        self.home, self.uv_cache = folder / "home", folder / "uv"
        self.server = Server(world)

    @property
    def is_taken(self):
        return self.home.exists()

    def lacks(self, paths):
        return not any((self._folder / path).exists() for path in paths)

    def recall(self, paths, make):
        """Return what `make` returns and leave the `paths` that it makes, but call it only once."""
        assert self.lacks(paths)
        copy = self._folder / files.digest(paths)
        if paths in self._copies:
            result, requests = self._copies[paths]
            _copy(paths, copy, self._folder)
            self.server.requests += requests
            return result
        earlier = len(self.server.requests)
        result = make()
        _copy(paths, self._folder, files.fresh(copy))
        self._copies[paths] = result, self.server.requests[earlier:]
        return result

    def vacate(self, leftovers):
        """Move the home folder to `leftovers`, and forget the test's requests and faults."""
        self.home.rename(leftovers)
        files.remove(self.uv_cache)
        self.server.faults, self.server.requests = {}, []


def _copy(paths, source, target):
    """Copy with the times and the hard links, which is how rocmbuild knows its files."""
    names = [path for path in paths if (source / path).exists()]
    subprocess.run(["/bin/cp", "-a", "--parents", *names, target], cwd=source, check=True)
