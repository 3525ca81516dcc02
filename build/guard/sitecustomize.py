"""Close the openings that vLLM has no setting for. Python runs this in each process of a server."""

import contextlib
import importlib.machinery
import importlib.util
import json
import os
import socket
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any


def _keep_stores_on_loopback(distributed: Any) -> None:
    """torch's rendezvous store listens on every interface, whichever address it is given."""
    if not hasattr(distributed, "TCPStore"):
        return
    start = distributed.TCPStore.__init__

    def start_on_loopback(self: object, *ordered: Any, **named: Any) -> None:
        given = dict(zip(("host_name", "port", "world_size", "is_master"), ordered, strict=False))
        given |= named
        family = {"127.0.0.1": socket.AF_INET, "localhost": socket.AF_INET, "::1": socket.AF_INET6}
        host, has_socket = given.get("host_name"), given.get("master_listen_fd") is not None
        if given.get("is_master") and host in family and not has_socket:
            # If the port is taken, torch shares the store that has the port, or reports the clash.
            with contextlib.suppress(OSError):
                listener = socket.create_server((host, given["port"]), family=family[host])
                named["master_listen_fd"] = listener.detach()
        start(self, *ordered, **named)

    distributed.TCPStore.__init__ = start_on_loopback


def _keep_code_at_its_revision(loader: Any) -> None:
    """Load a repository's Python only from the commit that rocmbuild or the cache has for it.

    Before vLLM 0.31 a request can name another revision, and code that a model borrows from another
    repository would come from that repository's newest commit.
    """
    from huggingface_hub import try_to_load_from_cache

    fetch, pins = loader.get_cached_module_file, json.loads(os.environ["ROCMBUILD_GUARD_CODE"])

    def fetch_pinned(pretrained_model_name_or_path: Any, module_file: str, **named: Any) -> Any:
        repository = str(pretrained_model_name_or_path)
        if not Path(repository).is_dir():
            cached = try_to_load_from_cache(repository, module_file)
            first = Path(cached).parent.name if isinstance(cached, str) else None
            named["revision"] = pins.get("*") or pins.get(repository.lower()) or first
        return fetch(pretrained_model_name_or_path, module_file, **named)

    loader.get_cached_module_file = fetch_pinned


def _restore_secrets() -> None:
    """Give vLLM the real text of the words that are masked on its command line, which ps shows."""
    for stars, word in json.loads(os.environ.pop("ROCMBUILD_FLAGS_SECRET", "[]")):
        if stars in sys.argv:
            sys.argv[sys.argv.index(stars)] = word


class _AfterImport:
    """An import hook that calls a function with a module, as soon as the module is loaded."""

    def __init__(self, name: str, change: Callable[[Any], None]) -> None:
        self._name, self._change = name, change

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        spec: Any = name == self._name and importlib.machinery.PathFinder.find_spec(name, path)
        if not spec:
            return None
        load = spec.loader.exec_module

        def load_and_change(module: Any) -> None:
            load(module)
            self._change(module)

        spec.loader.exec_module = load_and_change
        return spec


def _run_next_sitecustomize() -> None:
    """This file hides the environment's own sitecustomize, which has to run too."""
    rest = [folder for folder in sys.path if Path(folder) != Path(__file__).parent]
    if (spec := importlib.machinery.PathFinder.find_spec("sitecustomize", rest)) and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


_restore_secrets()
sys.meta_path.insert(0, _AfterImport("torch.distributed", _keep_stores_on_loopback))
if "ROCMBUILD_GUARD_CODE" in os.environ:
    _CODE_LOADER = "transformers.dynamic_module_utils"
    sys.meta_path.insert(0, _AfterImport(_CODE_LOADER, _keep_code_at_its_revision))
_run_next_sitecustomize()
