"""vLLM's optional Rust parts: building them with the host's cargo, and what they are for."""

import shutil
from pathlib import Path

from rocmbuild import files, process
from rocmbuild.engine.stage import Job
from rocmbuild.errors import FetchError, HostError, UsageError
from rocmbuild.file_stamps import Snapshot
from rocmbuild.shipped import tables
from rocmbuild.stacks.catalogue import is_among

_MANIFEST = "rust/Cargo.toml"


def features(version: str) -> list[str]:
    """Return the features of a vLLM version that need the Rust parts."""
    rows = tables("rust", "needs-rust")
    return [str(row["feature"]) for row in rows if is_among(version, str(row["versions"]))]


def programs() -> dict[str, Path]:
    found = {name: shutil.which(name, path=process.search_path()) for name in ("cargo", "rustc")}
    if missing := [name for name, path in found.items() if not path]:
        raise HostError(
            f"--rust needs {' and '.join(missing)} on PATH.",
            "Install Rust with rustup or from your distribution, or leave out --rust.",
        )
    return {name: Path(path or "") for name, path in found.items()}


def identity(tools: dict[str, Path]) -> str:
    """Return a hash that changes when Rust is upgraded.

    With rustup, the vLLM source selects the Rust version.
    """
    programs = Snapshot.of(path.resolve() for path in tools.values())
    return files.digest([programs.digest, process.inherited("RUSTUP_TOOLCHAIN", "PROTOC")])


def prepare(job: Job, tools: dict[str, Path], source: Path, home: Path) -> dict[str, str]:
    """Download the crates that the source's Cargo.lock pins, and return the build's variables."""
    if not (source / _MANIFEST).exists():
        raise UsageError(f"This vLLM source has no {_MANIFEST}.", "Leave out --rust.")
    env = {
        # The compile has a home folder of its own, which holds neither Rust nor the crates.
        "CARGO_HOME": str(Path.home() / ".cargo"),
        "RUSTUP_HOME": str(Path.home() / ".rustup"),
        **process.inherited("CARGO_HOME", "RUSTUP_*", "PROTOC"),
        "CARGO": str(tools["cargo"]),
        "RUSTC": str(tools["rustc"]),
        "CARGO_TARGET_DIR": str(home / "cargo"),
        "CARGO_BUILD_JOBS": str(job.context.jobs()),
        "VLLM_REQUIRE_RUST_FRONTEND": "1",  # Otherwise a failure would just omit the Rust parts.
    }
    # These override the user's config.toml, whose target-cpu=native would tie a wheel to this CPU.
    if not any((folder / ".cargo").exists() for folder in (source, source / "rust")):
        env |= dict.fromkeys(("RUSTFLAGS", "RUSTC_WRAPPER"), "")
    if job.force:
        files.remove(home / "cargo")
    job.task.run(
        [tools["cargo"], "fetch", "--locked", *["--offline"] * job.context.offline],
        cwd=(source / _MANIFEST).parent,
        timeout=process.DOWNLOAD_SECONDS,
        env=env | process.inherited(*process.GIT, "CARGO_HTTP_*", "CARGO_REGISTR*"),
        or_raise=FetchError(
            "cargo couldn't fetch the crates of vLLM's Rust parts.",
            "Check the network and Rust's version, or leave out --rust.",
        ),
    )
    return env
