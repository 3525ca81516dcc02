"""Show how the build that is about to start will differ from the current build."""

from collections.abc import Sequence

from rocmbuild.builds.record import Record
from rocmbuild.ui.messages import Printer, say


def show_changes(current: Record, changes: Sequence[str], kept: str, out: Printer = say) -> None:
    """`kept` is the source that was taken from the build `current`, or else empty."""
    if kept:
        out(f"No setting names a vLLM, so the current build's source is kept: {kept}.")
    if changes:
        out(label=f"Compared with the current build, {current.id}:")
    for change in changes:
        out(change, "  ")
