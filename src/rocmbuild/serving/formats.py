"""The number formats of a server: whether vLLM runs the weights, and what the KV cache holds."""

from rocmbuild.checks import Check
from rocmbuild.models.checkpoints import Checkpoint
from rocmbuild.models.recipes import FlagValue, ServingCatalogue, Target
from rocmbuild.serving import flags as flag
from rocmbuild.serving.flags import Flag, Flags
from rocmbuild.stacks.releases import is_among

_CACHE = "kv-cache-dtype"
_SIXTEEN_BITS = ("float16", "bfloat16")
_DTYPES = {"half": "float16", "float": "float32", "auto": ""}


def dtype(checkpoint: Checkpoint, flags: Flags) -> str:
    """Return the format in which the model runs. vLLM runs float32 weights in bfloat16."""
    asked = flag.text(flags, "dtype").lower()
    stored = checkpoint.dtype if checkpoint.dtype in _SIXTEEN_BITS else "bfloat16"
    return _DTYPES.get(asked, asked) or stored


def cache_dtype(checkpoint: Checkpoint, flags: Flags) -> str:
    """Return the KV cache's format. With `auto`, vLLM takes the checkpoint's scheme."""
    if (asked := flag.text(flags, _CACHE)) not in ("", "auto"):
        return asked
    return "fp8" if "kv-cache" in checkpoint.quantization_traits else dtype(checkpoint, flags)


def is_quantized(cache: str) -> bool:
    return cache not in (*_SIXTEEN_BITS, "float32")


def cache_flags(
    checkpoint: Checkpoint, flags: Flags, target: Target, known: ServingCatalogue
) -> dict[str, Flag]:
    """Return the flags that keep the KV cache in 16 bits on a GPU that has no FP8."""
    made: dict[str, tuple[FlagValue, str]] = {}
    own = dtype(checkpoint, flags)
    is_ours = _CACHE not in flags and target.arch not in known.fp8_archs and own in _SIXTEEN_BITS
    if is_ours and is_quantized(cache_dtype(checkpoint, flags)):
        made[_CACHE] = own, f"the checkpoint asks for an FP8 cache, and {target.arch} has no FP8"
        if not checkpoint.dtype and "dtype" not in flags:
            made["dtype"] = own, "the model has to have the KV cache's format"
    # Triton's attention in vLLM 0.22 takes 16 bits only by the name auto, which this flag restores.
    is_named = _CACHE in made or flag.text(flags, _CACHE) == own
    skip = f"{_CACHE}-skip-layers"
    if is_named and is_among(target.vllm, "<0.23") and checkpoint.layers and skip not in flags:
        why = "vLLM 0.22 can keep a 16-bit KV cache only if it is told so for each layer"
        made[skip] = [str(layer) for layer in range(checkpoint.layers)], why
    return {name: flag.make(name, value, why) for name, (value, why) in made.items()}


def check(checkpoint: Checkpoint, flags: Flags, target: Target, known: ServingCatalogue) -> Check:
    found, cache = _weights(checkpoint, flags, target, known), cache_dtype(checkpoint, flags)
    lacks_fp8 = target.arch and target.arch not in known.fp8_archs
    if found.status in ("ok", "skip") and lacks_fp8 and cache.startswith("fp8"):
        detail = f"The KV cache is FP8, which {target.arch} lacks. That is reported to be slow."
        cause = _CACHE if _CACHE in flags else "dtype"
        return Check("format", "warn", detail, f"Leave out --{cause}.")
    return found


def _weights(
    checkpoint: Checkpoint, flags: Flags, target: Target, known: ServingCatalogue
) -> Check:
    asked = flag.text(flags, "quantization")
    method = "fp8" if "fp8" in asked else checkpoint.quantization or asked
    traits = {*checkpoint.quantization_traits, *["experts"] * bool(checkpoint.experts)}
    if "fp8" in (method, *traits) and target.arch and target.arch not in known.fp8_archs:
        traits.add("no-fp8")
    for rule in known.format:
        if rule.applies_to(target, method, traits) and (target.arch or rule.status == "fail"):
            detail = rule.detail.format(arch=target.arch, method=method)
            return Check("format", rule.status, detail, rule.fix)
    if not target.arch:
        return Check("format", "skip", "There is no GPU to compare it with.")
    if method:
        detail = f"Whether {target.arch} runs these {method} weights is left to vLLM."
        return Check("format", "skip", detail)
    if not checkpoint.architectures:
        return Check("format", "skip", "The model's config.json was not read.")
    return Check("format", "ok", f"vLLM has kernels for unquantized weights on {target.arch}.")
