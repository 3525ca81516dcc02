"""A home folder and a server that one test after another uses, and the builds that were made there.

A work folder holds its own path and its indexes' addresses, so a copy is good only in the same
place. Putting a copy back costs a fiftieth of a first build.
"""

import subprocess

from rocmbuild import files
from tests.server import Server

# All that a command makes, of what lies in the place.
_MADE = ("home/work", "home/cache", "home/wheelhouse", "home/compiled", "uv")


class Place:
    def __init__(self, folder, world):
        self._folder, self._copies = folder, {}
        self.home, self.uv_cache = folder / "home", folder / "uv"
        self.server = Server(world)

    @property
    def is_taken(self):
        return self.home.exists()

    @property
    def is_unused(self):
        """Whether no command has left anything here."""
        return not any((self._folder / name).exists() for name in _MADE)

    def recall(self, name, make):
        """Return what `make` returns and leave the files that it leaves, but call it only once."""
        assert self.is_unused
        copy = self._folder / name
        if name in self._copies:
            result, requests = self._copies[name]
            _copy(copy, self._folder)
            self.server.requests += requests
            return result
        earlier = len(self.server.requests)
        result = make()
        _copy(self._folder, files.fresh(copy))
        self._copies[name] = result, self.server.requests[earlier:]
        return result

    def vacate(self, leftovers):
        """Move the home folder to `leftovers`, and forget the test's requests and faults."""
        self.home.rename(leftovers)
        files.remove(self.uv_cache)
        self.server.faults, self.server.requests = {}, []


def _copy(source, target):
    """Copy with the times and the hard links, which is how rocmbuild knows its files."""
    names = [name for name in _MADE if (source / name).exists()]
    subprocess.run(["/bin/cp", "-a", "--parents", *names, target], cwd=source, check=True)
