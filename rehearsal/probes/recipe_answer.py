"""The probe of the `answer` check, for a twin in a recipe's number format."""

from pathlib import Path
from typing import Any

import twin_answer
import twin_model

from rehearsal.probes.twin_checkpoint import in_format


def probe(quantization: str | None, packing: dict[str, Any], dtype: str, **arguments: Any) -> None:
    def make(twin: dict[str, Any], folder: Path) -> tuple[Path, Path]:
        twin_model.make(twin, plain := folder / "plain")
        return in_format(plain, quantization, packing, dtype), plain

    twin_answer.probe(make=make, **arguments)
