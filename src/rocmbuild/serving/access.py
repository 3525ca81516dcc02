"""What a server is closed to by default, and the options that open each thing."""

import json
import re
from collections.abc import Sequence
from urllib.parse import urlsplit

from msgspec import Struct

from rocmbuild.errors import UsageError
from rocmbuild.models.recipes import FlagValue, Layer

ANY = "*"
# vLLM takes an empty list to allow every host. No URL has this host, and a refused client sees it.
NO_MEDIA = "NONE: see rocmbuild serve --allow-media"
CLOSED = Layer(
    flags={
        "host": "127.0.0.1",
        "port": 8000,
        "allowed-origins": "[]",
        "allowed-media-domains": [NO_MEDIA],
    },
    env={"VLLM_NO_USAGE_STATS": "1", "HF_HUB_DISABLE_TELEMETRY": "1"},
    why={
        "host": "only this machine can connect",
        "port": "vLLM's usual port",
        "allowed-origins": "no web page may call the server; --allow-origin allows one",
        "allowed-media-domains": "the server fetches no URL that a request names",
        "VLLM_NO_USAGE_STATS": "vLLM sends no statistics to its makers; --usage-stats allows that",
        "HF_HUB_DISABLE_TELEMETRY": "Hugging Face's libraries send no statistics",
    },
)


class Access(Struct, frozen=True):
    """What the user has opened."""

    keyless: bool = False
    """Whether the server may listen beyond loopback with no API key."""
    hosts: tuple[str, ...] = ()
    origins: tuple[str, ...] = ()
    media: tuple[str, ...] = ()
    usage_stats: bool = False
    kept_key: str = ""
    """The API key that an installed service has, for when the user gives none."""

    def layer(self) -> Layer:
        """Return the flags and variables that replace those of `CLOSED`."""
        flags: dict[str, FlagValue] = {}
        if self.origins:
            flags["allowed-origins"] = json.dumps(self.origins)
        if self.media:
            flags["allowed-media-domains"] = list(self.media)
        env: dict[str, str | int] = {"VLLM_NO_USAGE_STATS": "0"} if self.usage_stats else {}
        return Layer(flags=flags, env=env, why=dict.fromkeys([*flags, *env], "allowed by you"))


def hosts(option: str, typed: Sequence[str], *, wildcard: bool = False) -> tuple[str, ...]:
    """Return the host names in an option's values, which may be lists, or URLs as pasted."""
    return tuple(
        word if wildcard and word == ANY else _parts(option, word)[1] for word in _words(typed)
    )


def origins(option: str, typed: Sequence[str]) -> tuple[str, ...]:
    """Return the origins in an option's values, written as a browser sends them."""
    return tuple(word if word == ANY else _origin(option, word) for word in _words(typed))


def _origin(option: str, word: str) -> str:
    scheme, host, port = _parts(option, word)
    if not scheme:
        raise UsageError(
            f"{option} {word} doesn't say whether the page is http or https.",
            "Give the start of the page's address, such as http://localhost:3000.",
        )
    is_usual = port in (None, {"http": 80, "https": 443}.get(scheme))
    return f"{scheme}://{f'[{host}]' if ':' in host else host}{'' if is_usual else f':{port}'}"


def _words(typed: Sequence[str]) -> list[str]:
    return [word for text in typed for word in text.replace(",", " ").split()]


def _parts(option: str, word: str) -> tuple[str, str, int | None]:
    try:
        is_bare_ipv6 = word.count(":") > 1 and not re.search(r"[/\[]", word)
        url = urlsplit(word if "://" in word else f"//[{word}]" if is_bare_ipv6 else f"//{word}")
        host, port = (url.hostname or "").removesuffix(".").encode("idna").decode(), url.port
    except ValueError:
        host = ""
    if not re.fullmatch(r"[\w:][\w.:-]*", host):
        raise UsageError(
            f"{option} {word} doesn't name one host.",
            "Give each name in full, such as example.org or images.example.org.",
        )
    return url.scheme, host, port
