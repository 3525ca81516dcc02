"""Recognise secrets, and keep them out of what is shown, stored or put on a command line.

A secret is the login or the query of a URL, or a value whose name says so, such as HF_TOKEN,
--api-key or a JSON field "password". All output and every log pass through `redact`.
"""

import base64
import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import quote, unquote

STARS = "****"
SET_ASIDE = "ROCMBUILD_FLAGS_SECRET"
"""The variable that has the real text of a command line's masked words. build/guard reads it."""

_SECRET_NAME = re.compile(
    r"(?:^|_)(?:(?:api|access|auth|secret)?(?:token|key)|key_id|secret|passw(?:or)?d|pass|sig"
    r"|credentials?|auth|authorization|cookie|header|otlp\w*_headers|connection_string)$"
)
# Switches, and the special tokens of a tokenizer.
_OTHER_NAME = re.compile(
    r"disable|^(?:no|enable|use)_|(?:^|_)(?:bos|eos|pad|unk|image|video|start|end|per)_token$"
)
_URL = re.compile(r"(://|(?i:https?):/(?!/))((?:(?!://)\S)+)")
_HOST = r"(?:[\w.-]+\.[A-Za-z]{2,}|\d+(?:\.\d+){3}|localhost|\[[\da-fA-F:.]+\])(?::\d+)?"
_BARE_LOGIN = re.compile(r"(?<![\w/@:.%*-])[\w.%-]+:(?!/)[^\s/@'\"]{1,500}@(?!sha256:)(?=\w)")
_QUERY = re.compile(r"\?(?:[^\s\"'<>#`\\]|\\u0026)*[^\s\"'<>#`\\.,:;)]")
_FIELD = re.compile(
    r"(?<![\w.-])(?P<name>[\w.-]{0,60}?"
    r"(?i:token|key|key.?id|secret|pass\w{0,4}|sig|credentials?|auth\w{0,9}|cookie|header|string))"
    r"""(?:\\?["']\s*:\s*|=(?=\[?'))"""
    r"""(?P<value>\[[^\]\n]{0,2000}\]|"(?:\\.|[^"\\\n])*"|'[^'\n]*'|\\"[^"\n]*\\")"""
)
_QUOTED = re.compile(r"""(\\"|["'])((?:\\.|.)+?)\1""")
_TOKEN = re.compile(r"(?<=Bearer )(?!KEY\b)[\w.~+/=-]{8,}|(?<=hf_)[A-Za-z0-9]{30,}")

_known: tuple[str, ...] = ()
_links: dict[str, str] = {}


def is_secret(name: str) -> bool:
    """Return whether the name of a variable, a flag or a field says that its value is a secret."""
    plain = re.sub(r"[.-]|(?<=[a-z])(?=[A-Z])", "_", name).lower()
    return bool(_SECRET_NAME.search(plain)) and not _OTHER_NAME.search(plain)


def holds_secret(name: str, value: str) -> bool:
    return bool(value) and (is_secret(name) or _by_form(value) != value)


def found_in(data: object) -> set[str]:
    """Return the secrets in a text, a command line or a table, with their encoded spellings."""
    found: set[str] = set()
    _masked(data, found)
    spellings = ((one, unquote(one), quote(one, safe=""), json.dumps(one)[1:-1]) for one in found)
    return {text.strip() for some in spellings for text in some if text.strip("* \t\r\n")}


def remember(*data: object) -> None:
    """Have `redact` mask the secrets in `data` wherever they turn up, as in a server's answer."""
    global _known
    rare = filter(_is_rare, found_in(data))
    _known = tuple(sorted({*_known, *rare}, key=len, reverse=True))


def redact(text: str, also: Collection[str] = ()) -> str:
    """Return `text` with its secrets masked. `also` has the secrets that its author was given."""
    for secret in _known:
        text = text.replace(secret, STARS)
    for secret in sorted((one for one in also if one in text), key=len, reverse=True):
        whole_word = rf"(?<![\w/-]){re.escape(secret)}(?![\w/-])"
        text = text.replace(secret, STARS) if _is_rare(secret) else re.sub(whole_word, STARS, text)
    return _by_form(text)


def masked(data: Any) -> Any:
    """Return a copy of JSON data, or of a command line, with the secrets masked."""
    return _masked(data, None)


def set_aside(words: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Return a command line with no secret, and the variable from which `restored` completes it."""
    shown = _masked(words, set())
    pairs = [(stars, word) for stars, word in zip(shown, words, strict=True) if stars != word]
    return shown, {SET_ASIDE: json.dumps(pairs)} if pairs else {}


def restored(words: Sequence[str], variable: str) -> list[str]:
    whole = list(words)
    for stars, word in json.loads(variable or "[]"):
        if stars in whole:
            whole[whole.index(stars)] = word
    return whole


def login_of(url: str) -> tuple[str, str] | None:
    """Return the user name and the password in `url`, decoded."""
    if not (end := _login_length(rest := url.partition("://")[2])):
        return None
    user, _, password = rest[: end - 1].partition(":")
    return unquote(user), unquote(password)


def with_encoded_login(url: str) -> str:
    """Return `url` as URL parsers need it, although its password has a /, an @ or a space."""
    start, mark, rest = url.partition("://")
    if not (end := _login_length(rest)):
        return url
    return f"{start}{mark}{quote(rest[: end - 1], safe=':%!$&()*+,;=')}@{rest[end:]}"


def without_credentials(url: str) -> str:
    """Return `url` without its login. An ssh URL keeps its user name, which ssh needs."""
    start, mark, rest = url.partition("://")
    end = _login_length(rest)
    user = f"{rest[: end - 1].partition(':')[0]}@" if end and start.endswith("ssh") else ""
    return start + mark + user + rest[end:]


def storable(url: str) -> str:
    """Return `url` without its login, and with asterisks for its query.

    For the rest of this run, `link_for` gives the query back.
    """
    link = without_credentials(url)
    kept = re.sub(r"(?s)^([^#?]*://[^#?]*)\?[^#]+", rf"\1?{STARS}", link)
    if kept != link:
        _links[kept] = link
    return kept


def lacks_query(url: str) -> bool:
    return f"?{STARS}" in url


def link_for(url: str) -> str:
    """Return the link that `storable` made `url` of, or else `url` with no asterisks."""
    return _links.get(url, url.replace(f"?{STARS}", ""))


def _is_rare(secret: str) -> bool:
    """A short secret or a plain word may as well be a part of a path, which has to stay whole."""
    return len(secret) >= 8 and not re.fullmatch("[a-z]{,15}", secret)


def _login_length(rest: str) -> int:
    """Return the length of the login, with its @, in what follows a URL's scheme."""
    authority = re.split(r"[/?#]", rest, maxsplit=1)[0]
    usual = authority.rfind("@") + 1
    if ":" not in authority or re.fullmatch(_HOST, authority[usual:]):
        return usual
    # A password's / ends the authority early. But an @ may also come before a git ref.
    if later := re.match(rf".*?(?<!\.git)@(?={_HOST}/|[\w.-]+:\d+$)", rest[:2000]):
        return later.end()
    has_port = usual or re.match(r"\[|[^:]*:(\d+(?!\w)|$)", authority)
    later = None if has_port else re.match(r"[^@]*@(?:[^/@]*@)*", rest)
    return later.end() if later else usual


def _by_form(text: str, found: set[str] | None = None) -> str:
    """Mask what has the form of a secret, and add each secret to `found`."""
    seen = set() if found is None else found

    def note_login(login: str) -> None:
        user, _, password = login.partition(":")
        basic = base64.b64encode(unquote(f"{user}:{password}").encode(errors="replace")).decode()
        seen.update([password, basic, user if len(user) >= 16 else ""])

    def url(match: re.Match[str]) -> str:
        if not (end := _login_length(rest := match[2])):
            return match[0]
        if ":" not in rest[:end] and match.string.endswith("ssh", 0, match.start()):
            return match[0]
        note_login(rest[: end - 1])
        return f"{match[1]}{STARS}@{rest[end:]}"

    def bare_login(match: re.Match[str]) -> str:
        note_login(match[0][:-1])
        return f"{STARS}@"

    def query(match: re.Match[str]) -> str:
        before = re.split(r"\s", match.string[max(0, match.start() - 2000) : match.start()])[-1]
        if not ("://" in before or ("/" in before and "=" in match[0])):
            return match[0]
        for name, _, value in (part.partition("=") for part in match[0][1:].split("&")):
            seen.add(value if is_secret(name) or "signature" in name.lower() else "")
        return f"?{STARS}"

    def quoted(match: re.Match[str]) -> str:
        seen.add(match[2])
        return match[1] + STARS + match[1]

    def field(match: re.Match[str]) -> str:
        if not is_secret(match["name"]):
            return match[0]
        return match[0].removesuffix(match["value"]) + _QUOTED.sub(quoted, match["value"])

    if "@" in text:
        text = _BARE_LOGIN.sub(bare_login, _URL.sub(url, text))
    if "?" in text:
        text = _QUERY.sub(query, text)
    if "'" in text or '"' in text:
        text = _FIELD.sub(field, text)
    return _TOKEN.sub(STARS, text) if "Bearer " in text or "hf_" in text else text


def _masked(data: Any, found: set[str] | None, *, is_named: bool = False) -> Any:
    """Mask by names and forms, adding to `found`. With no `found`, mask remembered secrets too."""
    if isinstance(data, str):
        if not (is_named and data):
            return redact(data) if found is None else _by_form(data, found)
        if found is not None:
            found.update([data, data.partition("=")[2] if len(data.rstrip("=")) > 16 else ""])
        return STARS
    if isinstance(data, Mapping):
        return {
            _masked(name, found): _masked(value, found, is_named=is_secret(str(name)))
            for name, value in data.items()
        }
    if isinstance(data, list | tuple):
        return list(_masked_words(data, found, is_named))
    return data


def _masked_words(words: Sequence[Any], found: set[str] | None, is_named: bool) -> Iterator[Any]:
    follows_flag = False
    for word in words:
        if not is_named and (flag := re.match(r"--?([A-Za-z][\w.-]*)(=|$)", str(word))):
            follows_flag = is_secret(flag[1])
            yield flag[0] + _masked(word[flag.end() :], found, is_named=follows_flag)
        else:
            yield _masked(word, found, is_named=is_named or follows_flag)
