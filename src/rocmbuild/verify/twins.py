"""The catalogue of twins: tiny models with the architectures of real ones."""

import tomllib

import msgspec
from msgspec import Struct

from rocmbuild.shipped import shipped


class Twin(Struct, frozen=True, forbid_unknown_fields=True):
    architecture: str
    text: dict[str, object]
    config: dict[str, object] = {}
    tokens: dict[str, str] = {}
    words: tuple[str, ...] = ()
    token_ids: dict[str, str] = {}
    placeholders: dict[str, str] = {}
    processors: dict[str, str] = {}
    processor_settings: dict[str, dict[str, object]] = {}
    weight_scales: dict[str, float] = {}

    @property
    def requests(self) -> tuple[str, ...]:
        """The kinds of request that the model takes, in the order in which they are sent."""
        return ("text", *self.placeholders)


def load() -> dict[str, Twin]:
    """Return each twin by the name of its architecture."""
    catalogue = tomllib.loads((shipped("build") / "catalogue/twins.toml").read_text())
    twins: dict[str, Twin] = {}
    for table in catalogue["twin"]:
        base = msgspec.to_builtins(twins[table.pop("base")]) if "base" in table else {}
        parts = [
            *(catalogue["text"][name] for name in table.pop("text-from")),
            table.get("text", {}),
        ]
        fields = base | {key.replace("-", "_"): value for key, value in table.items()}
        fields["text"] = {key: value for part in parts for key, value in part.items()}
        fields["config"] = base.get("config", {}) | table.get("config", {})
        fields["weight_scales"] = catalogue["weight-scales"] | fields.get("weight_scales", {})
        twins[table["architecture"]] = msgspec.convert(fields, Twin)
    return twins
