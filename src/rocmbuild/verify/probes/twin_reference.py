"""Compare an answer of vLLM's with what transformers computes on the CPU, in float32."""

import sys
from pathlib import Path
from typing import Any

import torch
import transformers


class Reference:
    def __init__(self, architecture: str, folder: Path) -> None:
        self._model = getattr(transformers, architecture).from_pretrained(folder, dtype="float32")
        has_media = (folder / "preprocessor_config.json").exists()
        reader = transformers.AutoProcessor if has_media else transformers.AutoTokenizer
        self._processor = reader.from_pretrained(folder)
        if hasattr(sys.modules[type(self._model).__module__], "get_vision_merged_shape"):
            _merge_slices_singly(self._model.model.vision_tower.vit_merger)

    def prompt(self, question: str, kind: str) -> str:
        """Return the chat prompt for a question that comes with a text, an image or a video."""
        parts = [{"type": kind}, {"type": "text", "text": question}]
        messages = [{"role": "user", "content": question if kind == "text" else parts}]
        options = {"tokenize": False, "add_generation_prompt": True, "enable_thinking": False}
        return str(self._processor.apply_chat_template(messages, **options))

    def compare(
        self,
        prompt: str,
        media: dict[str, Any],
        prompt_ids: list[int],
        answer_ids: list[int],
        logprobs: list[dict[int, float]],
    ) -> dict[str, object]:
        """Return the two prompts, and the two log-probabilities of each token that vLLM listed."""
        options: dict[str, Any] = {}
        if "image" in media:
            options = {"images": [media["image"]]}
        if "video" in media:
            frames, about = media["video"]
            about = {key: about[key] for key in ("fps", "total_num_frames", "frames_indices")}
            options = {"videos": [frames], "video_metadata": [about], "do_sample_frames": False}
        inputs = dict(self._processor(text=[prompt], return_tensors="pt", **options))
        expected_ids = inputs["input_ids"][0].tolist()

        # The reference reads vLLM's answer, so that one near tie doesn't make the rest differ.
        inputs["input_ids"] = torch.tensor([expected_ids + answer_ids])
        inputs.pop("attention_mask", None)
        if "mm_token_type_ids" in inputs:
            kinds = inputs["mm_token_type_ids"]
            inputs["mm_token_type_ids"] = torch.nn.functional.pad(kinds, (0, len(answer_ids)))
        with torch.no_grad():
            rows = self._model(**inputs).logits[0, len(expected_ids) - 1 : -1].log_softmax(-1)
        return {
            "prompt": prompt_ids,
            "expected_prompt": expected_ids,
            "got": [value for listed in logprobs for value in listed.values()],
            "expected": [
                row[token].item()
                for row, listed in zip(rows, logprobs, strict=True)
                for token in listed
            ],
        }


def _merge_slices_singly(merger: Any) -> None:
    """Work around transformers 5.15, whose MiniCPM-V crashes on slices of different sizes."""
    merge = merger.forward

    def forward(states: Any, sizes: Any, **_: Any) -> Any:
        slices = zip(states.split(sizes.prod(dim=1).tolist(), dim=1), sizes.split(1), strict=True)
        return torch.cat([merge(*one) for one in slices], dim=1)

    merger.forward = forward
