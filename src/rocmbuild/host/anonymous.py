"""Replace the names of users and machines with placeholders, and restore them."""

import contextlib
import getpass
import os
import re
import socket
from pathlib import Path

_HOME = "/home/_me_"
# Nobody's name is here, though a user or host may well be called rocm, amd or root.
_SYSTEM = re.compile(r"/(usr|sys|proc|dev|etc|bin|lib|lib64|var/lib|opt/rh|opt/rocm[-\d.]*)(/|$)")
_OTHER_HOME = re.compile(r"^(/home|/var/home|/mnt/\w/Users)/[^/]+")


class Anonymiser:
    """Replaces the caller's names with placeholders, and placeholders with the caller's names."""

    def __init__(self) -> None:
        self._home = Path.home()
        names = {"_host_": socket.gethostname().partition(".")[0]}
        with contextlib.suppress(KeyError, OSError):  # A container's user may have no name.
            names["_user_"] = getpass.getuser()
        names["_sudoer_"] = os.environ.get("SUDO_USER", "")
        self._names = {mark: name for mark, name in names.items() if re.search(r"[^\W\d]", name)}

    def hide(self, text: str) -> str:
        if not self._names:
            return text
        marks = {name: mark for mark, name in self._names.items()}
        words = "|".join(map(re.escape, sorted(marks, key=len, reverse=True)))
        # Placeholders match first and stay, since a user may be called "user".
        pattern = rf"{'|'.join(self._names)}|(?<![^\W_])(?:{words})(?![^\W_])"
        return re.sub(pattern, lambda match: marks.get(match[0], match[0]), text)

    def reveal(self, text: str) -> str:
        for mark, name in self._names.items():
            text = text.replace(mark, name)
        return text.replace(_HOME, str(self._home))

    def hide_path(self, path: Path) -> Path:
        if self._home != self._home.parent and path.is_relative_to(self._home):
            return Path(_HOME, self.hide(str(path.relative_to(self._home))))
        if _SYSTEM.match(str(path)) or path.is_relative_to(_HOME):
            return path
        hidden = self.hide(str(path))
        return Path(_OTHER_HOME.sub(lambda m: m[0] if "/_" in m[0] else f"{m[1]}/_other_", hidden))

    def reveal_path(self, path: str) -> Path:
        return Path(self.reveal(path))
