"""Read the Hugging Face hub and its cache. huggingface_hub loads slowly, so is imported late."""

from pathlib import Path

from rocmbuild.errors import FetchError

# A checkpoint's configuration, tokenizer, processors, templates and code.
SMALL_FILES = ("*.json", "*.jinja", "*.model", "*.tiktoken", "*.txt", "*.py")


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


def newest_commit(model: str, revision: str, token: str | None) -> str:
    """Return the commit that a branch or a tag has on the hub."""
    from huggingface_hub import HfApi

    try:
        return str(HfApi(token=token).model_info(model, revision=revision, timeout=15).sha)
    except Exception as error:  # The library's errors and its HTTP client's share no other base.
        said = str(error).strip().partition("\n")[0]
        raise FetchError(
            f"Can't ask the hub for the newest revision of {model}: {said}",
            "Check the id and the network. For a gated model, run hf auth login or set HF_TOKEN.",
        ) from None


def config_and_sizes(
    model: str, revision: str, token: str | None
) -> tuple[bytes, dict[str, int]] | None:
    """Return config.json and the size of each file, or None if the hub doesn't give them."""
    from huggingface_hub import HfApi, RepoFile, hf_hub_url

    api = HfApi(token=token)
    try:
        # The listing has no time limit, so a request that has one goes first.
        url = hf_hub_url(model, "config.json", revision=revision)
        api.get_hf_file_metadata(url=url, timeout=15)
        listed = list(api.list_repo_tree(model, revision=revision))
        config = Path(api.hf_hub_download(model, "config.json", revision=revision)).read_bytes()
    except Exception:  # The library's errors and those of its HTTP client share no other base.
        return None
    return config, {file.path: file.size for file in listed if isinstance(file, RepoFile)}


def download_without_weights(model: str, revision: str, token: str | None, offline: bool) -> Path:
    """Return the model's folder in the cache, with at least the `SMALL_FILES` in it."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    disable_progress_bars()
    try:
        folder = snapshot_download(
            model,
            revision=revision,
            token=token,
            allow_patterns=list(SMALL_FILES),
            ignore_patterns=["*/*", "*.index.json"],
            local_files_only=offline,
        )
    except Exception as error:  # These errors share no other base, as in config_and_sizes.
        said = str(error).strip().partition("\n")[0]
        raise FetchError(
            f"Can't get the configuration and the tokenizer of {model}: {said}",
            "Check the id. For a gated model, run hf auth login or set HF_TOKEN.",
        ) from None
    return Path(folder)


def tensor_headers(model: str, revision: str, token: str | None) -> dict[str, object]:
    """Return each tensor's entry in the safetensors headers. Only the headers are downloaded."""
    from huggingface_hub import HfApi

    try:
        found = HfApi(token=token).get_safetensors_metadata(model, revision=revision)
    except Exception as error:  # As above.
        said = str(error).strip().partition("\n")[0]
        raise FetchError(
            f"Can't read which tensors {model} has: {said}",
            "A trial of a quantized model needs the hub, or the checkpoint's folder.",
        ) from None
    return {
        name: {"dtype": one.dtype, "shape": one.shape, "data_offsets": one.data_offsets}
        for file in found.files_metadata.values()
        for name, one in file.tensors.items()
    }
