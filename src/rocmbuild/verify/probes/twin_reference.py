"""Compare an answer of vLLM's with what transformers computes on the CPU, in float32."""

import base64
import io
import sys
import tempfile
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

    def tokens(self, prompt: list[int]) -> dict[str, Any]:
        """Return the model's inputs for a prompt of tokens."""
        return {"input_ids": torch.tensor([prompt])}

    def text(self, prompt: str, **media: Any) -> dict[str, Any]:
        return dict(self._processor(text=[prompt], return_tensors="pt", **media))

    def chat(self, question: str, kind: str = "text", url: str = "") -> dict[str, Any]:
        """Return the model's inputs for a question, which may come with a data URL of that kind."""
        parts = [{"type": kind}, {"type": "text", "text": question}]
        messages = [{"role": "user", "content": parts if url else question}]
        options = {"tokenize": False, "add_generation_prompt": True, "enable_thinking": False}
        prompt = self._processor.apply_chat_template(messages, **options)
        content = base64.b64decode(url.partition(",")[2])
        return self.text(prompt, **{"image": _image, "video": _video}[kind](content) if url else {})

    def compare(
        self,
        inputs: dict[str, Any],
        prompt: list[int],
        answer: list[int],
        listed: list[dict[int, float]],
    ) -> dict[str, object]:
        """Return the fields of a `Reply`. `listed` has vLLM's last rows of log-probabilities."""
        expected_prompt = inputs["input_ids"][0].tolist()
        # The reference reads vLLM's answer, so that one near tie doesn't make the rest differ.
        inputs = inputs | self.tokens(expected_prompt + answer[:-1])
        inputs.pop("attention_mask", None)
        if (kinds := inputs.get("mm_token_type_ids")) is not None:
            inputs["mm_token_type_ids"] = torch.nn.functional.pad(kinds, (0, len(answer) - 1))
        with torch.no_grad():
            rows = self._model(**inputs).logits[0, -len(listed) :]
        errors, logits = [], []
        for row, given in zip(rows, listed[-len(rows) :], strict=True):
            got, expected = torch.tensor(list(given.values())), row[list(given)]
            # The rounding of one large logit moves all log-probabilities alike. So they are
            # compared as logits, and their probabilities have to add up to 1. Without every
            # token, only a large move shows that they don't.
            offset = (expected - got).mean()
            excess = got.logsumexp(-1) if len(got) == len(row) else (offset - row.logsumexp(-1)) / 8
            got += offset
            errors.append(
                (((got - expected).square().mean() + excess**2).sqrt() / row.std()).item()
            )
            logits.append(dict(zip(given, got.tolist(), strict=True)))
        return {
            "prompt": prompt,
            "expected_prompt": expected_prompt,
            "answer": answer,
            "expected_text": self._processor.decode(answer, skip_special_tokens=True),
            "errors": errors,
            "logits": logits[-len(answer) :],
        }


def _image(content: bytes) -> dict[str, Any]:
    from PIL import Image

    return {"images": [Image.open(io.BytesIO(content)).convert("RGB")]}


def _video(content: bytes) -> dict[str, Any]:
    import cv2
    import numpy

    with tempfile.NamedTemporaryFile(buffering=0) as file:
        file.write(content)
        video, frames = cv2.VideoCapture(file.name), []
        while (frame := video.read()[1]) is not None:
            frames.append(frame[..., ::-1])  # OpenCV gives blue first.
    about = {"total_num_frames": len(frames), "frames_indices": list(range(len(frames)))}
    about["fps"] = video.get(cv2.CAP_PROP_FPS)
    return {"videos": [numpy.stack(frames)], "video_metadata": [about], "do_sample_frames": False}


def _merge_slices_singly(merger: Any) -> None:
    """Work around transformers 5.15, whose MiniCPM-V crashes on slices of different sizes."""
    merge = merger.forward

    def forward(states: Any, sizes: Any, **_: Any) -> Any:
        slices = zip(states.split(sizes.prod(dim=1).tolist(), dim=1), sizes.split(1), strict=True)
        return torch.cat([merge(*one) for one in slices], dim=1)

    merger.forward = forward
