"""Read the Hugging Face hub and its cache.

huggingface_hub loads slowly, so it is imported late.
"""

import contextlib
import fnmatch
import functools
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

from msgspec import Struct

from rocmbuild import files, network, stored
from rocmbuild.errors import FetchError, UsageError

T = TypeVar("T")

# A checkpoint's configuration, tokenizer, processors, templates and code.
SMALL_FILES = ("*.json", "*.jinja", "*.model", "*.tiktoken", "*.txt", "*.py")
_SECONDS = 20
# A file gets more time by its size, at this rate.
_BYTES_A_SECOND = 50_000
_LOG_IN = "Check the id and the network. For a gated model, run hf auth login or set HF_TOKEN."


def is_hub_id(model: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.:-]*", model)) and not Path(model).exists()


class _WeightIndex(Struct):
    weight_map: dict[str, str]


def cache() -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE).absolute()


def is_offline() -> bool:
    from huggingface_hub import constants

    return constants.HF_HUB_OFFLINE


def cached_folder(model: str, revision: str, holding: str = "config.json") -> Path | None:
    """Return the model's folder in the cache, if the file `holding` has been downloaded."""
    from huggingface_hub import try_to_load_from_cache

    try:
        config = try_to_load_from_cache(model, holding, revision=revision)
    except ValueError:  # The hub allows no such id.
        return None
    return Path(config).parent if isinstance(config, str) else None


def cached_commit(model: str, revision: str) -> str | None:
    """Return the commit that a branch or a tag had when the hub's client last downloaded it."""
    for name in ("config.json", "params.json", "tokenizer_config.json"):
        if folder := cached_folder(model, revision, name):
            return folder.name
    return None


def refuse_token_in_clear(token: str | None, endpoint: str | None = None) -> None:
    """Raise an error if the hub's client would send `token`, or the user's own, unencrypted."""
    from huggingface_hub import constants

    if not network.is_in_clear(endpoint := endpoint or constants.ENDPOINT):
        return
    network.refuse_login_in_clear(endpoint)
    in_variable = os.environ.get("HF_TOKEN") or os.environ.get("HUGGING_FACE_HUB_TOKEN")
    is_stored = Path(constants.HF_TOKEN_PATH).exists()
    if token or in_variable or (is_stored and not constants.HF_HUB_DISABLE_IMPLICIT_TOKEN):
        raise UsageError(
            f"Your Hugging Face token would go to HF_ENDPOINT, {endpoint}, unencrypted.",
            "Use https. If that mirror needs no token, unset HF_TOKEN and set"
            " HF_HUB_DISABLE_IMPLICIT_TOKEN=1.",
        )


def newest_commit(model: str, revision: str, token: str | None) -> str:
    """Return the commit that a branch or a tag has on the hub."""
    from huggingface_hub import HfApi

    info = functools.partial(HfApi(token=token).model_info, model, revision=revision)
    return str(_ask(f"the newest revision of {model}", token, info).sha)


def files_and_sizes(
    model: str, revision: str, token: str | None, wanted: Callable[[dict[str, int]], list[str]]
) -> tuple[dict[str, Path], dict[str, int]] | None:
    """Return the files that `wanted` picks from the listing, and the size of every file.

    Return None if the hub doesn't give them, or if the model has no config.json.
    """
    with contextlib.suppress(FetchError):
        if "config.json" in (sizes := _sizes(model, revision, token)):
            return {n: _download(model, revision, token, n, sizes) for n in wanted(sizes)}, sizes
    return None


def download_without_weights(model: str, revision: str, token: str | None, offline: bool) -> Path:
    """Return the model's folder in the cache, with at least the `SMALL_FILES` in it."""
    from huggingface_hub import snapshot_download

    try:
        sizes = {} if offline or is_offline() else _sizes(model, revision, token)
    except FetchError:
        if not cached_folder(model, revision):
            raise
        sizes = {}
    # One by one: the library's own pool of threads would keep rocmbuild from ending after a stall.
    for name in sizes:
        is_small = any(fnmatch.fnmatchcase(name, pattern) for pattern in SMALL_FILES)
        if is_small and not name.endswith(".index.json"):
            _download(model, revision, token, name, sizes)
    folder = functools.partial(
        snapshot_download,
        model,
        revision=revision,
        allow_patterns=list(SMALL_FILES),
        ignore_patterns=["*/*", "*.index.json"],
        local_files_only=True,
    )
    return Path(str(_in_time(f"the configuration and the tokenizer of {model}", folder, _SECONDS)))


def tensor_headers(model: str, revision: str, token: str | None) -> dict[str, object]:
    """Return each tensor's entry in the safetensors headers. Only the headers are downloaded."""
    from huggingface_hub import HfApi

    header = functools.partial(
        HfApi(token=token).parse_safetensors_file_metadata, revision=revision
    )
    try:
        names, sizes = {"model.safetensors"}, _sizes(model, revision, token)
        if not names <= sizes.keys() and (index := "model.safetensors.index.json") in sizes:
            file = _download(model, revision, token, index, sizes)
            names = set(stored.read(file, _WeightIndex, None).weight_map.values())
        found = [
            _ask(f"the tensors of {model}", token, functools.partial(header, model, name))
            for name in sorted(names)
        ]
    except FetchError as error:
        error.fix = "A trial of a quantized model needs the hub, or the checkpoint's folder."
        raise
    return {**_entries(found)}


def headers_in(paths: Iterable[Path]) -> dict[str, dict[str, Any]]:
    """Return each tensor's entry in the headers of local safetensors files."""
    from huggingface_hub import parse_local_safetensors_file_metadata

    entries: dict[str, dict[str, Any]] = {}
    for file in paths:
        try:
            entries |= _entries([parse_local_safetensors_file_metadata(file)])
        except OSError:
            raise
        except Exception:  # JSON of the wrong shape raises errors of many kinds.
            raise UsageError(f"{file} is damaged.", "Download it again.") from None
    return entries


def _entries(headers: Iterable[Any]) -> dict[str, dict[str, Any]]:
    return {
        name: {
            "dtype": one.dtype,
            "shape": one.shape,
            "data_offsets": [*map(int, one.data_offsets)],
        }
        for header in headers
        for name, one in header.tensors.items()
    }


def _sizes(model: str, revision: str, token: str | None) -> dict[str, int]:
    from huggingface_hub.hf_api import HfApi, RepoFile

    def listing() -> dict[str, int]:
        listed = HfApi(token=token).list_repo_tree(model, revision=revision)
        return {file.path: file.size for file in listed if isinstance(file, RepoFile)}

    return _ask(f"the list of the files of {model}", token, listing)


def _download(
    model: str, revision: str, token: str | None, name: str, sizes: dict[str, int]
) -> Path:
    from huggingface_hub import HfApi
    from huggingface_hub.utils.tqdm import disable_progress_bars

    disable_progress_bars()
    what = f"{name} of {model}"
    if sizes[name] > files.MOST_DATA:
        raise network.TooLarge(what, files.MOST_DATA)
    fetch = functools.partial(HfApi(token=token).hf_hub_download, model, name, revision=revision)
    seconds = _SECONDS + sizes[name] / _BYTES_A_SECOND
    return Path(str(_ask(what, token, fetch, seconds)))


def _ask(what: str, token: str | None, call: Callable[[], T], seconds: float | None = None) -> T:
    refuse_token_in_clear(token)
    return _in_time(what, call, seconds or _SECONDS)


def _in_time(what: str, call: Callable[[], T], seconds: float) -> T:
    try:
        return network.within(seconds, call)
    except Exception as error:  # The library's errors and its HTTP client's share no other base.
        is_late = isinstance(error, TimeoutError)
        said = (
            "the hub didn't answer in time." if is_late else str(error).strip().partition("\n")[0]
        )
        raise FetchError(f"Can't get {what}: {said}", _LOG_IN) from None
