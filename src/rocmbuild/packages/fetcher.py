"""Turn pins into files on this machine."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from msgspec.structs import replace
from packaging.requirements import Requirement
from packaging.version import Version

from rocmbuild import network
from rocmbuild.credentials import lacks_query, storable
from rocmbuild.packages.download import Downloads
from rocmbuild.packages.index import Index
from rocmbuild.packages.pins import Pin
from rocmbuild.packages.uv import Python, Uv
from rocmbuild.process import Task
from rocmbuild.settings import Settings


class Fetcher:
    """Fetches and builds pinned packages.

    `family` is the GPU family for AMD's `rocm` sdist, which would otherwise guess one.
    """

    def __init__(
        self,
        task: Task,
        settings: Settings,
        scratch: Path,
        family: str = "",
        kept: Sequence[Path] = (),
    ) -> None:
        self._settings, self._family = settings, family
        self.sources: dict[Path, str] = {}
        """The address of each file that `checked` has downloaded."""
        # A user who sets --cache-dir is short of space, and uv's cache holds all of torch.
        moved = settings.cache_dir / "uv" if "cache-dir" in settings.given else None
        self.uv = Uv(task, scratch, settings.offline, moved, settings.work_dir / "envs")
        self.downloads = Downloads(
            task,
            settings.cache_dir,
            offline=settings.offline,
            indexes=[settings.torch_index] if settings.torch_index else [],
            kept=kept,
        )

    def index(self, url: str) -> Index:
        """Return the index at `url`, or the user's mirror of it."""
        return Index(self._settings.torch_index or url, self.downloads, self._settings.cache_dir)

    def published(self, python: Python, name: str, version: str, sha256: str, kind: str) -> Path:
        """Return a release's "sdist" or "wheel" from the user's index, checked by its hash."""
        if cached := self.downloads.cached(sha256):
            return cached
        return self.downloads.fetch(self.uv.locate(python, name, version, sha256, kind), sha256)

    def checked(self, text: str) -> str:
        """Return a requirement, with a checked copy of its file if that comes over plain http.

        uv would read or even build the file, and ignore the hash in its address.
        """
        requirement = Requirement(text)
        if not network.is_in_clear(url := requirement.url or ""):
            return text
        sha256 = network.hash_in(url, "Run sha256sum on a copy of the file that you trust.")
        file = self.downloads.fetch(url := url.partition("#")[0], sha256).resolve()
        self.sources[file], requirement.url = url, file.as_uri()
        return str(requirement)

    def wheel(self, pin: Pin, python: Python) -> Path:
        """Return the wheel for `pin`, building it if the pin is an sdist."""
        file = pin.path or self.downloads.cached(pin.sha256) or self._fetch(pin, python)
        if pin.is_wheel:
            return file
        env = {"ROCM_SDK_TARGET_FAMILY": self._family} if pin.vendor else {}
        return self.uv.wheel_from_sdist(python, file, self._settings.cache_dir, env)

    def local(self, pin: Pin, python: Python) -> Pin:
        wheel = self.wheel(pin, python)
        if pin.is_wheel:
            return replace(pin, path=wheel)
        return replace(Pin.of_wheel(wheel), vendor=pin.vendor)

    def installable(self, pins: Iterable[Pin], python: Python) -> list[Pin]:
        """Return `pins` with the vendor's packages as local files. uv fetches most public ones.

        uv can't follow a link that lacks its query, and would show its logins to a build script.
        """
        has_logins = bool(self.uv.logins())

        def is_for_uv(pin: Pin) -> bool:
            return not (pin.vendor or lacks_query(pin.url) or (has_logins and not pin.is_wheel))

        return [pin if is_for_uv(pin) else self.local(pin, python) for pin in pins]

    def _fetch(self, pin: Pin, python: Python) -> Path:
        url = pin.url
        if self.downloads.has_copy(pin):
            return self.downloads.fetch(url, pin.sha256)
        if pin.vendor and self._settings.torch_index:
            mirrored = self.index("").releases(pin.name, python.version)
            url = mirrored.get(Version(pin.version), pin).url
        elif lacks_query(url) and pin.vendor:
            missing = f"The index's link to {pin.filename} had a query, which no lock keeps."
            self.uv.task.note(f"{missing} If the link needs it, pass --torch-index.", warning=True)
        elif lacks_query(url) and not self._settings.offline:
            kind = "wheel" if pin.is_wheel else "sdist"
            url = storable(self.uv.locate(python, pin.name, pin.version, pin.sha256, kind))
        return self.downloads.fetch(url, pin.sha256)
