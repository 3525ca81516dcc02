"""Talk to a running server's OpenAI API."""

import ipaddress
import os
import re
from typing import TypeVar
from urllib.parse import urlsplit

import msgspec
import requests
from msgspec import Struct

from rocmbuild.errors import CheckError, UsageError, suggest
from rocmbuild.process import safe

T = TypeVar("T")
DEFAULT_URL = "http://127.0.0.1:8000"
KEY_VARIABLE = "VLLM_API_KEY"


class NoAnswer(CheckError):
    """The server hung, died, or isn't there."""


class Refused(CheckError):
    """The server answered with an error."""


class Model(Struct, frozen=True):
    id: str
    root: str | None = None
    max_model_len: int | None = None


class _Models(Struct, frozen=True):
    data: list[Model]


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class Client:
    def __init__(self, url: str, timeout: float, key: str | None = None) -> None:
        self.url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        try:
            address = urlsplit(self.url)
            sound = address.scheme in ("http", "https") and address.port != 0
        except ValueError:
            sound = False
        if not (sound and address.hostname) or address.username or address.query:
            raise UsageError(
                f"{url} is not a server's address.",
                f"Give one like {DEFAULT_URL}, and any key in {KEY_VARIABLE}.",
            )
        self.is_local = is_loopback(address.hostname)
        self.key = (key or os.environ.get(KEY_VARIABLE, "")).strip()
        if not re.fullmatch(r"[ -~]*", self.key):
            raise UsageError(f"{KEY_VARIABLE} is not one line of ASCII.", "Set it again.")
        self._timeout = timeout
        self._session = requests.Session()
        # A proxy can't reach this machine's loopback address.
        self._session.trust_env = not self.is_local
        # vLLM drops a connection just after refusing a request, which would fail the next one.
        self._session.headers["Connection"] = "close"
        if self.key:
            self._session.headers["Authorization"] = f"Bearer {self.key}"

    def model(self, name: str | None) -> Model:
        """Return the served model called `name`, or the first model if `name` is None."""
        models = {model.id: model for model in self.ask("models", _Models).data}
        if not models:
            raise Refused("The server lists no model.", "Read the server's log.")
        if name and name not in models:
            raise UsageError(f"The server has no model {name}.", suggest(name, models))
        return models[name or next(iter(models))]

    def ask(self, route: str, answer: type[T], body: dict[str, object] | None = None) -> T:
        return self._decode(route, self._send(route, body), answer)

    def stream(self, route: str, chunk: type[T], body: dict[str, object]) -> list[T]:
        """Return the events of a streamed answer, once the answer is whole."""
        lines = self._send(route, body | {"stream": True}).splitlines()
        events = [line.removeprefix(b"data:").strip() for line in lines if line[:5] == b"data:"]
        if events[-1:] != [b"[DONE]"]:
            raise Refused("The streamed answer has no end.", "Check any proxy in between.")
        return [self._decode(route, event, chunk) for event in events[:-1]]

    def _decode(self, route: str, content: bytes, answer: type[T]) -> T:
        try:
            return msgspec.json.decode(content, type=answer)
        except (msgspec.DecodeError, UnicodeError):
            said = f"{self.url}/v1/{route} is not an OpenAI API. It said: {self._quote(content)}"
            raise Refused(said, "Check --url, and the server's log.") from None

    def _quote(self, content: bytes) -> str:
        text = safe(content.decode(errors="replace"), [self.key] if self.key else [])
        return " ".join(text.split())[:300]

    def _send(self, route: str, body: dict[str, object] | None) -> bytes:
        url, explain = f"{self.url}/v1/{route}", "Run rocmbuild explain on the server's log."
        try:
            reply = self._session.request(
                "POST" if body else "GET", url, json=body, timeout=(10, self._timeout)
            )
        except requests.ReadTimeout:
            raise NoAnswer(
                f"{url} gave no answer in {self._timeout:g} s.",
                "Raise --timeout if it is still tuning kernels. If it hangs, serve with"
                " -- --enforce-eager.",
            ) from None
        except requests.RequestException as error:
            raise NoAnswer(
                f"{url} can't be reached, or dropped the connection ({type(error).__name__}).",
                "Check --url, and wait until rocmbuild serve says that it is ready. If the server"
                " died, run rocmbuild explain on its log.",
            ) from None
        if not reply.ok:
            fix = f"Set {KEY_VARIABLE}." if reply.status_code in (401, 403) else explain
            raise Refused(f"{url} answered {reply.status_code}: {self._quote(reply.content)}", fix)
        return reply.content
