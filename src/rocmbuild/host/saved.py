"""A saved host: the files that were read, and a manifest of what files can't show."""

from pathlib import Path

from msgspec import Struct

from rocmbuild import stored
from rocmbuild.errors import UsageError
from rocmbuild.host.anonymous import Anonymiser
from rocmbuild.host.view import Disk, HostView, Node

FORMAT = 1
MANIFEST = "rocmbuild-host.json"


class SavedHost(Struct):
    format: int
    complete: bool = True
    platform: str = ""
    programs: dict[str, str] = {}
    links: dict[str, str] = {}
    nodes: dict[str, Node] = {}
    disks: dict[str, Disk] = {}
    contents: list[str] = []
    """Every saved file and folder, so that a later save replaces nothing else."""


class SavedView(HostView):
    def __init__(self, root: Path, manifest: SavedHost) -> None:
        super().__init__(root)
        self.complete = manifest.complete
        self._manifest = manifest
        self._anonymiser = Anonymiser()

    def at(self, path: Path | str) -> Path:
        return super().at(self._key(Path(path)))

    def read(self, path: Path | str) -> str:
        return self._anonymiser.reveal(super().read(path))

    def resolve(self, path: Path) -> Path:
        target = self._manifest.links.get(self._key(path))
        return self._anonymiser.reveal_path(target) if target else path

    def which(self, program: str) -> Path | None:
        found = self._manifest.programs.get(program)
        return self._anonymiser.reveal_path(found) if found else None

    def node(self, path: Path) -> Node | None:
        found, recorded = super().node(path), self._manifest.nodes.get(str(path))
        if not (found and recorded):
            return found
        usable = recorded.usable and found.usable
        return Node(usable, recorded.mode, self._anonymiser.reveal(recorded.group))

    def disk(self, role: str, folder: Path) -> Disk | None:
        return self._manifest.disks.get(role)

    def platform(self) -> str:
        return self._manifest.platform

    def _key(self, path: Path) -> str:
        return str(self._anonymiser.hide_path(path))


def open_root(folder: Path) -> HostView:
    """Return a view of a saved host, or of any folder that is laid out like `/`."""
    if not folder.is_dir():
        raise UsageError(
            f"--root {folder} is not a folder.", "Name one that `rocmbuild doctor --save` wrote."
        )
    root = folder.resolve()
    manifest = read_manifest(root)
    return SavedView(root, manifest) if manifest else HostView(root)


def read_manifest(folder: Path) -> SavedHost | None:
    view, file = HostView(folder), folder / MANIFEST
    if not view.exists(f"/{MANIFEST}"):
        return None
    text = view.read(f"/{MANIFEST}")
    manifest = stored.decode(text, SavedHost, file, FORMAT, fix="Save the host to a new folder.")
    for path in (*manifest.programs.values(), *manifest.links.values()):
        if not path.startswith("/") or "\0" in path:
            raise UsageError(f"{file} is damaged: {path!r} is not an absolute path.", "Correct it.")
    return manifest


# Scripts may still use the former name.
Manifest = SavedHost
