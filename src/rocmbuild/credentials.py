"""Keep credentials out of everything that is shown or stored."""

import re

_USERINFO = re.compile(r"(?<=://)[^/\s]+@")
_QUERY = re.compile(r"(?i)([?&][\w-]*(?:token|key|signature|password|secret)=)[^&\s'\"]+")


def redact(text: str) -> str:
    """Return `text` with the credentials in every URL replaced by asterisks."""
    return _QUERY.sub(r"\1****", _USERINFO.sub("****@", text))


def without_credentials(url: str) -> str:
    """Return `url` without its login, for storing and reuse. An ssh URL keeps its user name, which
    ssh needs."""
    return url if url.startswith("ssh://") else _USERINFO.sub("", url, count=1)
