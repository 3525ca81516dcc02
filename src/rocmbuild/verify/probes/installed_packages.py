"""List the installed packages without importing any of them."""

import importlib.metadata
import importlib.util
import re


def probe() -> dict[str, object]:
    versions, triton_owners, vllm_info = {}, [], None
    for found in importlib.metadata.distributions():
        name = re.sub(r"[-_.]+", "-", found.metadata["Name"] or "").lower()
        versions[name] = found.version
        record = found.read_text("RECORD") or ""
        if re.search(r"(?m)^triton/__init__\.py,", record):
            triton_owners.append(name)
        if name == "vllm" and (info := re.search(r"(?m)^(.*-info)/METADATA,", record)):
            vllm_info = str(found.locate_file(info[1]))
    vllm = importlib.util.find_spec("vllm")
    return {
        "versions": versions,
        "triton_owners": sorted(triton_owners),
        "vllm_info": vllm_info,
        "vllm_folder": next(iter(vllm.submodule_search_locations or ()), None) if vllm else None,
    }
