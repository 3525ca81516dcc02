"""Read a model's architecture and size from its files, or else from its recipe."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from rocmbuild import files
from rocmbuild.errors import UsageError
from rocmbuild.models import hub
from rocmbuild.models.recipes import Feature, Heads, Recipe


class Checkpoint(Struct, frozen=True):
    """A model's architecture and sizes. A size of 0 means unknown."""

    source: str
    architectures: tuple[str, ...] = ()
    quantization: str | None = None
    weights: int = 0
    kv_per_token: int = 0
    """Bytes of KV cache per token, with 16-bit keys and values."""
    length: int = 0
    heads: tuple[Heads, ...] = ()
    """One entry for each kind of attention layer."""
    features: tuple[Feature, ...] = ()
    """`latent-attention` is DeepSeek's kind of attention, which has back ends of its own. `mtp` is
    a head for multi-token prediction, with which the model drafts for itself."""
    has_zero_points: bool = False
    """Whether the checkpoint is GPTQ with sym=false."""
    hidden_size: int = 0
    experts: int = 0


class _Config(Struct, frozen=True):
    architectures: tuple[str, ...] | None = None
    quantization_config: dict[str, object] | None = None
    text_config: "_Config | None" = None
    llm_config: "_Config | None" = None
    num_hidden_layers: int | None = None
    layer_types: tuple[str, ...] | None = None
    full_attention_interval: int | None = None
    sliding_window: Any = None
    use_sliding_window: bool = True
    hybrid_override_pattern: Any = None
    attn_layer_period: Any = None
    hidden_size: int | None = None
    num_attention_heads: int | None = None
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    global_head_dim: int | None = None
    num_global_key_value_heads: int | None = None
    kv_lora_rank: int | None = None
    qk_rope_head_dim: int | None = None
    max_position_embeddings: int | None = None
    q_lora_rank: int | None = None
    mtp_num_hidden_layers: int | None = None
    num_mtp_layers: int | None = None
    num_nextn_predict_layers: int | None = None
    num_experts: Any = None
    num_local_experts: Any = None
    n_routed_experts: Any = None


def is_hub_id(model: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.:-]*", model)) and not Path(model).exists()


def hub_cache() -> Path:
    return hub.cache()


def require_checkpoint(model: str) -> None:
    path = Path(model)
    if path.is_dir():
        is_gguf = any(path.glob("*.gguf")) and not _weights(_sizes(path))
    elif path.is_file():
        with path.open("rb") as stream:
            is_gguf = stream.read(4) == b"GGUF" or path.suffix.lower() == ".gguf"
    else:
        is_gguf = bool(re.search(r"(?i)[-_.]gguf(:\w+)?$", model))
    if is_gguf:
        raise UsageError(
            f"{model} is GGUF, llama.cpp's format, where a safetensors checkpoint is needed.",
            "Give the original model's id, or its folder with config.json and *.safetensors."
            " Or serve this file with llama.cpp.",
        )
    if not is_hub_id(model) and not any(
        (path / n).exists() for n in ("config.json", "params.json")
    ):
        problem = "is not a folder with a config.json" if path.exists() else "doesn't exist"
        raise UsageError(
            f"{model} {problem}.", "Give a checkpoint's folder, or an id such as Qwen/Qwen3.5-4B."
        )


def of_recipe(recipe: Recipe) -> Checkpoint:
    return Checkpoint(
        "the recipe's estimate",
        (recipe.architecture,) if recipe.architecture else (),
        recipe.quantization,
        int(recipe.weights_gb * 1e9),
        int(recipe.kv_kib_per_token * 1024),
        heads=tuple(filter(None, (recipe.heads, recipe.full_attention_heads))),
    )


def read(model: str, revision: str, *, online: bool, token: str | None) -> Checkpoint | None:
    """Describe the model from its folder, the cache or the hub. Return None if that fails.

    vLLM may still get the files, and says why if it can't.
    """
    if not is_hub_id(model):
        return _in_folder(Path(model))
    folder = hub.cached_folder(model, revision)
    if (cached := folder and _in_folder(folder)) and cached.weights:
        return cached
    if not (found := online and hub.config_and_sizes(model, revision, token)):
        return None
    try:
        return _describe(*found, "the hub's listing")
    except msgspec.DecodeError:
        return None


def _in_folder(folder: Path) -> Checkpoint | None:
    if not (file := folder / "config.json").is_file():
        return None
    try:
        return _describe(files.read_text(file, "model's config"), _sizes(folder), "its files")
    except msgspec.ValidationError:
        return None  # Valid JSON, but in an unknown shape.
    except msgspec.DecodeError as error:
        raise UsageError(f"{file} is damaged: {error}.", "Download it again.") from None


def _sizes(folder: Path) -> dict[str, int]:
    return {file.name: file.stat().st_size for file in folder.iterdir() if file.is_file()}


def _weights(sizes: Mapping[str, int]) -> int:
    """Return the size of the weights in bytes, or 0 if they are missing or incomplete.

    A repository may hold the same weights in several formats, of which vLLM loads one.
    """
    for form in (r"(?!consolidated).*\.safetensors", r".*\.safetensors", r"pytorch_model.*\.bin"):
        if names := [name for name in sizes if re.fullmatch(form, name)]:
            shards = re.search(r"-of-(\d+)\.", names[0])
            partial = shards and len(names) < int(shards[1])
            return 0 if partial else sum(sizes[name] for name in names)
    return 0


def _describe(config_json: str | bytes, sizes: Mapping[str, int], source: str) -> Checkpoint:
    config = msgspec.json.decode(config_json, type=_Config)
    text = config.text_config or config.llm_config or config
    table = config.quantization_config or text.quantization_config or {}
    signs: dict[Feature, int | None] = {
        "latent-attention": text.kv_lora_rank or text.q_lora_rank,
        "mtp": text.mtp_num_hidden_layers or text.num_mtp_layers or text.num_nextn_predict_layers,
    }
    experts = (text.num_experts, text.num_local_experts, text.n_routed_experts)
    return Checkpoint(
        source,
        config.architectures or (),
        _quantization(table),
        _weights(sizes),
        _kv_per_token(text),
        text.max_position_embeddings or 0,
        _heads(text),
        tuple(feature for feature, sign in signs.items() if sign),
        table.get("quant_method") == "gptq" and table.get("sym") is False,
        text.hidden_size or 0,
        next((count for count in experts if isinstance(count, int)), 0),
    )


def _quantization(table: dict[str, object]) -> str | None:
    method = str(table.get("quant_method", ""))
    forms = (method, table.get("quant_algo"), table.get("format"))
    is_fp8 = any(form in ("fp8", "fbgemm_fp8", "FP8", "float-quantized") for form in forms)
    return "fp8" if is_fp8 else method or None


def _kv_per_token(text: _Config) -> int:
    """Return the bytes of KV cache per token, or 0 if unknown.

    Only full-attention layers count: the other kinds keep a state that doesn't grow with length.
    """
    windowed = text.sliding_window and text.use_sliding_window
    if text.layer_types:
        layers = sum(kind in ("full_attention", "attention") for kind in text.layer_types)
    elif windowed or text.hybrid_override_pattern or text.attn_layer_period:
        return 0  # Not every layer counts, and each such model has its own way to say which.
    else:
        layers = (text.num_hidden_layers or 0) // (text.full_attention_interval or 1)
    if text.kv_lora_rank:
        return layers * (text.kv_lora_rank + (text.qk_rope_head_dim or 0)) * 2
    head_size, _, kv_heads = _heads(text)[-1]
    return layers * kv_heads * head_size * 2 * 2


def _heads(text: _Config) -> tuple[Heads, ...]:
    queries = text.num_attention_heads or 1
    size, kv = text.head_dim or (text.hidden_size or 0) // queries, text.num_key_value_heads
    usual = (size, queries, kv or queries)
    # Gemma's full-attention layers have other heads than its windowed layers.
    full = (text.global_head_dim or size, queries, text.num_global_key_value_heads or usual[2])
    return tuple(dict.fromkeys((usual, full)))
