"""Make a twin (a tiny model), and have vLLM answer a text, an image and a video on the GPU."""

import json
import math
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

_QUESTION = "What is shown here? Answer in one short sentence, and name the colours."
_ENGINE = {
    "enforce_eager": True,
    "max_model_len": 1024,
    "max_num_seqs": 2,
    "max_num_batched_tokens": 1024,
    "kv_cache_memory_bytes": 32 << 20,
    # vLLM refuses to start unless this share is free, and another server may be running.
    "gpu_memory_utilization": 0.01,
    "skip_mm_profiling": True,
}


def probe(twin: dict[str, Any], device: int, flags: dict[str, Any], results: str) -> None:
    """Append a line to the file `results` after each request, so that a crash loses no other."""
    _use_only(device)
    # Where there is a GPU, transformers would give the reference's CPU tensors to these packages.
    sys.modules.update(dict.fromkeys(("fla", "causal_conv1d")))  # type: ignore[arg-type]
    import twin_model
    from twin_reference import Reference
    from vllm import LLM, ModelRegistry, SamplingParams

    stop_tuning()
    # Given the class itself, vLLM doesn't start a second Python to inspect the model.
    name = twin["architecture"]
    ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())
    with tempfile.TemporaryDirectory() as folder:
        twin_model.make(twin, Path(folder))
        reference = Reference(name, Path(folder))
        engine = LLM(folder, language_model_only=not twin["placeholders"], **flags | _ENGINE)
        sampling = SamplingParams(temperature=0, max_tokens=8, logprobs=5, ignore_eos=True)
        for kind in ("text", *twin["placeholders"]):
            prompt, media = reference.prompt(_QUESTION, kind), _media(kind)
            request = {"prompt": prompt} | ({"multi_modal_data": media} if media else {})
            (reply,) = engine.generate(request, sampling, use_tqdm=False)
            (answer,) = reply.outputs
            listed = [{n: one.logprob for n, one in top.items()} for top in answer.logprobs]
            ids = list(reply.prompt_token_ids), list(answer.token_ids)
            with Path(results).open("a") as file:
                print(json.dumps(reference.compare(prompt, media, *ids, listed)), file=file)


def _use_only(device: int) -> None:
    """Hide the other GPUs, since vLLM takes the first. This has to come before torch's import."""
    chosen = os.environ.get("HIP_VISIBLE_DEVICES") or os.environ.get("CUDA_VISIBLE_DEVICES")
    only = chosen.split(",")[device] if chosen else str(device)
    os.environ.update(HIP_VISIBLE_DEVICES=only, CUDA_VISIBLE_DEVICES=only)


def stop_tuning() -> None:
    """Let each Triton kernel take its first configuration that runs. Trying all takes minutes."""
    from triton.runtime.autotuner import Autotuner

    candidates = Autotuner.prune_configs

    def first_that_runs(self: Any, kwargs: dict[str, Any]) -> list[Any]:
        configs = list(candidates(self, kwargs))
        for config in configs:
            if math.isfinite(self._bench(*self.nargs.values(), config=config, **kwargs)[0]):
                return [config]
        return configs[:1]

    Autotuner.prune_configs = first_that_runs


def _media(kind: str) -> dict[str, Any]:
    """Return blocks of random colours. No picture is square, so that swapped sides show."""
    import numpy
    from PIL import Image

    def frames(count: int, rows: int, columns: int) -> Any:
        colours = numpy.random.default_rng(0).integers(256, size=(count, rows, columns, 3))
        return colours.astype(numpy.uint8).repeat(32, axis=1).repeat(32, axis=2)

    if kind == "image":  # Large enough for MiniCPM-V to cut it into slices.
        return {kind: Image.fromarray(frames(1, 12, 20)[0])}
    if kind == "video":  # As vLLM's own loader gives a video: frames by rows by columns by colours.
        about = {"fps": 2.0, "duration": 1.0, "total_num_frames": 2, "frames_indices": [0, 1]}
        about |= {"video_backend": "opencv", "do_sample_frames": False}
        return {kind: (frames(2, 6, 8), about)}
    return {}
