"""Open what earlier releases of rocmbuild stored. builds/migrate.py does so for work folders.

A stored type names one of the functions on tables as its `migration`. The reader in stored.py calls
that function once the table is known to be valid. A table of today's release keeps its meaning.
"""

import contextlib
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from rocmbuild import files
from rocmbuild.checks import Check

Table = dict[str, Any]

TORCHVISION = "0.26"
"""The series that a record of the `resolve` stage stands for if the record names none."""
SET_ASIDE = ".rocmbuild-before"
"""Where an environment has its former contents, if an earlier release was killed in an upgrade."""

_PATCHED = re.compile(r"\+rocm\d+\.\d+(\.gfx[0-9a-f]+)+(\.custom)?\.b[0-9a-f]{10}$")
_MINICPM = "MiniCPMV4_6ForConditionalGeneration"
# The known faults that an earlier rocmbuild warned of without their names, and how it worded each.
_WARNINGS = {
    "minicpmv-image-size": "placeholders for",
    "video-frame-size": "given video: (vLLM's prompt|.* placeholders)",
    "minicpmv-merger-weights": "named '[qkv]_proj'",
    "minicpmv-merger-names": "qkqkv_proj",
    "gptq-zero-points": "^gptq_gemm",
    "awq-bfloat16": "^awq_gemm",
    "attention-past-the-end": "^hybrid_attention",
    "gguf-iq3s-table": "^gguf_dequantize",
    "mrope-past-the-end": "^multimodal_rotary|_triton_mrope_forward",
    "llmm1-long-rows": ": 6144 inputs",
    "wvsplitk-one-output": ": 512 inputs",
}

_HASH, _LOG = "[0-9a-f]{10}", r"\A(# |\$ |\Z)"
_STAGE = "source|resolve|venv|torch|triton|amdsmi|canary|flash-attn|vllm|install|verify|wheelhouse"
# What the releases that kept no record made, by its name and by how a line of its `_head` begins.
_MADE = {
    "work": {
        rf"envs/run-{_HASH}(-\d+)?": r"rocmbuild\.json$|rocmbuild-unfinished$|\.rocmbuild-own$",
        rf"envs/build-{_HASH}": r"pyvenv\.cfg$",
        rf"out/({_STAGE})-{_HASH}": r"([\w.+!-]+\.whl|hashes\.json|complete|pylock\.build\.toml)$",
        rf"records/({_STAGE})/{_HASH}\.json": r' *"inputs": ',
        rf"records/({_STAGE})/{_HASH}\.log|logs/({_STAGE}|bisect|run)\.log": _LOG,
        rf"records/({_STAGE})/latest": rf"-> {_HASH}\.json$",
        "records/git": "(?!-> )",
        r"records/no-ccache|tuning/\.lock": r"\A\Z",
        rf"trees/(vllm|triton)-{_HASH}": r"(source|objects|toolchain\.cmake)$",
        rf"trees/sdist-{_HASH}": r"(stamps|vllm|\.vllm\.unpacking)$",
        rf"trees/bisect-{_HASH}": rf"(repository|{_HASH}\.json)$",
        "trees/tools/patch": "#!",
        rf"tuning/{_HASH}\.json": r' *"model": ',
        rf"tuning/{_HASH}\.answers": rf"{_HASH}\.json$",
        rf"tuning/{_HASH}\.svg": r"<(\?xml|svg) ",
    },
    "cache": {
        "uv|ccache|objects|downloads/by-address": "(?!-> )",
        rf"built/(rocmbuild-)?{_HASH}": r"[\w.+!-]+\.whl$",
        "downloads/[0-9a-f]{64}": r"\.checked$",
        rf"downloads/wheelhouses/{_HASH}": r"(SHA256SUMS|unpacked|stamps|\.\S+\.version)$",
        rf"git/{_HASH}(-shallow)?": "HEAD$",
        rf"git/{_HASH}(-shallow)?\.lock": r"\A\Z",
        rf"indexes/{_HASH}": r"\Ahttps?://",
        rf"triton/(checks|serve-{_HASH})": r"[\w-]{32,}$",
        r"triton/\.triton": "(llvm|json|nvidia)$",
    },
}

# What the releases that kept no inventory left in an environment, besides its packages.
_UNFINISHED = "rocmbuild-unfinished"
_BY_UV = re.compile(
    r"pyvenv\.cfg|CACHEDIR\.TAG|\.gitignore|\.lock|lib64|lib/[^/]+/site-packages/_virtualenv\.(py|pth)"
    r"|bin/(python[\d.]*t?|activate(\.(bat|csh|fish|nu|ps1|xsh)|_this\.py)?|(deactivate|pydoc)\.bat)"
)


def build_record(table: Table) -> Table:
    return _with_checks(table, table.get("settings", {}))


def manifest(table: Table) -> Table:
    """The first release stored no id, and ended the build's name with a digest."""
    build_id = table.get("id") or table.get("name", "")[-10:]
    return _with_checks(table, table["inputs"]) | {"id": build_id}


def commit_verdict(table: Table) -> Table:
    """Refuse a good commit with no list of checks, since any known fault counted as good then."""
    if table["verdict"] == "good" and not table.get("checked"):
        raise msgspec.ValidationError("it lists no checks")
    return table


def unrecorded(root: Path, kind: str, marker: Mapping[str, object]) -> Iterator[Path]:
    """Yield what a release that kept no ledger made in a work folder or a cache."""
    # A cache's marker lists the folders that didn't exist before rocmbuild came.
    listed = marker.get("folders", ["envs", "logs", "out", "records", "scratch", "trees"])
    for top in [*listed, "tuning"] if isinstance(listed, list) else []:
        near = (*(root / top).glob("*"), *(root / top).glob("*/*"), root / top)
        yield from (path for path in near if _looks_ours(root, kind, path))


def is_surely_ours(root: Path, kind: str, path: Path) -> bool:
    """Return whether an earlier release made `path`, even if it ran after the ledger began."""
    return bool(re.search(_HASH, path.name) or path.is_symlink()) and _looks_ours(root, kind, path)


def unlisted_in(venv: Path) -> set[str]:
    """Return the files that are in no package's RECORD, for an environment with no inventory."""
    near = (path for glob in ("*", "bin/*", "lib/*/*/_*") for path in venv.glob(glob))
    return {*filter(_BY_UV.fullmatch, (str(path.relative_to(venv)) for path in near)), _UNFINISHED}


def is_unfinished(venv: Path) -> bool:
    """Return whether an earlier release was killed as it made the environment."""
    return files.stamp(venv / _UNFINISHED).startswith("0:")


def _with_checks(table: Table, settings: Mapping[str, object]) -> Table:
    """Return a build's table with its checks as they are judged today.

    An earlier rocmbuild listed neither the models nor the failed tests, and its `gpu` and `answer`
    were weaker.
    """
    checks = msgspec.convert(table.get("checks", ()), tuple[Check, ...])
    is_earlier = not any(check.hosts or check.models for check in checks)
    is_patched = _PATCHED.search(table["vllm"]) and not any(
        map(settings.get, ("stock", "editable"))
    )

    def today(check: Check) -> Check:
        if check.models:
            return check
        if check.id == "registry":
            listed = re.fullmatch(r"ModelRegistry lists (.+)", check.detail)
            return replace(check, models=tuple(listed[1].split(", "))) if listed else check
        if check.id not in ("gpu", "model", "answer") or check.hosts:
            return check
        if check.status == "ok":
            return replace(check, outdated=True) if is_earlier and check.id != "model" else check
        if check.status == "skip" or check.failed or check.faults:
            return check
        return _with_tests(check, is_patched=bool(is_patched))

    return table | {"checks": msgspec.to_builtins([today(check) for check in checks])}


def _with_tests(check: Check, *, is_patched: bool) -> Check:
    """Return a failure or a warning with the tests that only its text named.

    A known fault was a plain warning, also in builds that were meant to have its fix.
    """
    tests = {text: test for text in check.detail.split("; ") if (test := _test_in(text))}
    failed = tuple(dict.fromkeys(tests.values()))
    if check.status == "fail":
        return replace(check, failed=failed)
    if is_patched:
        fix = "Build again with rocmbuild all, which patches this fault."
        return replace(check, status="fail", fix=fix, failed=failed)
    faults = {
        name: test
        for text, test in tests.items()
        for name, words in _WARNINGS.items()
        if re.search(words, text)
    }
    return replace(check, faults=faults)


def _test_in(problem: str) -> str | None:
    named = re.match(r"(?:a twin of )?(\w+) on gfx", problem)
    return named[1] if named else _MINICPM if " placeholders for " in problem else None


def _looks_ours(root: Path, kind: str, path: Path) -> bool:
    for pattern, sign in _MADE.get(kind, {}).items():
        if re.fullmatch(pattern, str(path.relative_to(root))):
            with contextlib.suppress(OSError):
                return bool(re.search(f"(?m)^(?:{sign})", _head(path)))
    return False


def _head(path: Path) -> str:
    """Return a link's target, the names in a folder, or the beginning of a file."""
    if path.is_symlink():
        return f"-> {path.readlink()}"
    if path.is_file():
        with path.open("rb") as stream:
            return stream.read(256).decode(errors="replace")
    return "\n".join(entry.name for entry in path.iterdir())
