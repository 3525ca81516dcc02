"""A CycloneDX bill of materials for one build."""

import uuid
from collections.abc import Iterable
from importlib.metadata import version
from urllib.parse import quote

from rocmbuild.packages.pins import Pin
from rocmbuild.wheelhouse.manifest import Manifest


def describe(manifest: Manifest, packages: Iterable[Pin]) -> dict[str, object]:
    components = {pin.name: _component(pin) for pin in packages}
    vllm = components.pop("vllm")
    vllm["pedigree"] = {
        "patches": [
            {"type": "unofficial", "diff": {"text": {"content": f"{name} sha256:{sha256}"}}}
            for name, sha256 in manifest.patches.items()
        ]
    }
    tool = {"type": "application", "name": "rocmbuild", "version": version("rocmbuild")}
    return {
        "bomFormat": "CycloneDX",
        "specVersion": "1.6",
        "serialNumber": uuid.uuid5(uuid.NAMESPACE_OID, manifest.name).urn,
        "version": 1,
        "metadata": {
            "timestamp": manifest.sealed,
            "tools": {"components": [tool]},
            "component": vllm,
            "properties": [
                {"name": f"rocmbuild:toolchain:{name}", "value": value}
                for name, value in manifest.toolchain.items()
            ],
        },
        "components": list(components.values()),
        "dependencies": [
            {"ref": vllm["bom-ref"], "dependsOn": [c["bom-ref"] for c in components.values()]}
        ],
    }


def _component(pin: Pin) -> dict[str, object]:
    purl = f"pkg:pypi/{pin.name}@{quote(pin.version)}"
    return {
        "type": "library",
        "bom-ref": purl,
        "name": pin.name,
        "version": pin.version,
        "purl": purl,
        "hashes": [{"alg": "SHA-256", "content": pin.sha256}],
        "externalReferences": [{"type": "distribution", "url": pin.url}] if pin.url else [],
    }
