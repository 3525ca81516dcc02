"""A host view that records everything read through it, so that the host can be saved."""

from pathlib import Path

from rocmbuild.host.driver import COMMAND_LINE
from rocmbuild.host.view import Disk, HostView, Node

_MODULES = ("amdgpu.", "ttm.", "amdttm.")


class Recorder(HostView):
    def __init__(self, view: HostView) -> None:
        super().__init__(view.root)
        self.complete = view.complete
        self._view = view
        self.texts: dict[Path, str] = {}
        self.present: set[Path] = set()
        self.links: dict[Path, Path] = {}
        self.programs: dict[str, Path] = {}
        self.nodes: dict[Path, Node] = {}
        self.disks: dict[str, Disk] = {}

    def at(self, path: Path | str) -> Path:
        return self._view.at(path)

    def read(self, path: Path | str) -> str:
        # Read once: free memory changes from one read to the next, and a replay has one value.
        file = Path(path)
        if file not in self.texts:
            self.texts[file] = self._view.read(file)
            if file == COMMAND_LINE:  # Its other words name the machine's disks and addresses.
                words = self.texts[file].replace('"', "").split()
                self.texts[file] = " ".join(word for word in words if word.startswith(_MODULES))
        return self.texts[file]

    def exists(self, path: Path | str) -> bool:
        if found := self._view.exists(path):
            self.present.add(Path(path))
        return found

    def resolve(self, path: Path) -> Path:
        if (real := self._view.resolve(path)) != path:
            self.links[path] = real
        return real

    def which(self, program: str) -> Path | None:
        if found := self._view.which(program):
            self.programs[program] = found
        return found

    def node(self, path: Path) -> Node | None:
        if found := self._view.node(path):
            self.nodes[path] = found
            self.present.add(path)
        return found

    def disk(self, role: str, folder: Path) -> Disk | None:
        if found := self._view.disk(role, folder):
            self.disks[role] = found
        return found

    def platform(self) -> str:
        return self._view.platform()
