"""Make a twin: a tiny checkpoint with a real model's architecture, and seeded random weights."""

import itertools
import string
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers

# From vLLM 0.34, a warm-up step samples from NaN and goes on with the result, which can be any
# number below this one.
_VOCABULARY = 1024
# ChatML, with the switch for thinking that Qwen's and MiniCPM-V's own templates have.
_TEMPLATE = """\
{% for message in messages %}<|im_start|>{{ message.role }}
{% if message.content is string %}{{ message.content }}{% else %}\
{% for part in message.content %}\
{% if 'image' in part.type %}IMAGE{% elif 'video' in part.type %}VIDEO\
{% else %}{{ part.text }}{% endif %}\
{% endfor %}{% endif %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
<think>
{% if enable_thinking is false %}
</think>

{% endif %}{% endif %}"""


def make(twin: dict[str, Any], folder: Path) -> Any:
    """Save the twin that an entry of twins.toml describes in `folder`, and return its model."""
    needed = len(_tokenizer(twin["tokens"], twin["words"], 0))
    tokenizer = _tokenizer(twin["tokens"], twin["words"], _VOCABULARY - needed)
    ids = {name: tokenizer.convert_tokens_to_ids(text) for name, text in twin["token_ids"].items()}
    text = twin["text"] | {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    has_vision = "vision_config" in twin["config"]
    settings = twin["config"] | ids | ({"text_config": text} if has_vision else text)
    model_class = getattr(transformers, twin["architecture"])
    torch.manual_seed(0)
    model = model_class(model_class.config_class(**settings))
    _randomize(model, twin["weight_scales"])
    _attend_to_self(model)
    # A twin that said special tokens or spaces at random would seem to think, or to answer nothing.
    blank = [n for n in range(len(tokenizer)) if not tokenizer.decode([n]).strip()]
    model.get_output_embeddings().weight.data[[*tokenizer.get_added_vocab().values(), *blank]] *= (
        0.1
    )
    model.to(torch.bfloat16).save_pretrained(folder)

    template = _TEMPLATE
    for kind, placeholder in twin["placeholders"].items():
        template = template.replace(kind.upper(), placeholder)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    if processors := twin["processors"]:
        image, video = (
            getattr(transformers, processors[kind])(**twin["processor_settings"].get(kind, {}))
            for kind in ("image", "video")
        )
        getattr(transformers, processors["whole"])(
            image_processor=image,
            video_processor=video,
            tokenizer=tokenizer,
            chat_template=template,
        ).save_pretrained(folder)
        image.save_pretrained(folder)  # As in the real checkpoints.
    return model


def _tokenizer(special: dict[str, str], words: list[str], more: int) -> Any:
    """Return a tokenizer with a token for each byte, and `more` that only the model says."""
    by_byte = tokenizers.pre_tokenizers.ByteLevel
    pairs = itertools.islice(map("".join, itertools.product(string.ascii_letters, repeat=2)), more)
    vocabulary = {text: n for n, text in enumerate([*sorted(by_byte.alphabet()), *pairs])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    backend.pre_tokenizer = by_byte(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<|im_start|>"])
    backend.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>", *words])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        unk_token="<unk>",
        extra_special_tokens=special,
    )


def _randomize(model: Any, scales: dict[str, float]) -> None:
    """Give every layer weights that keep its output as large as its input.

    With transformers' own small starting weights, most layers would hardly change the answer, and
    a wrong kernel would go unseen. `scales` has a factor for the weights whose names end so.
    """
    for name, parameter in model.named_parameters():
        values = parameter.data
        if name.endswith(("q_norm.weight", "k_norm.weight")):
            values += 0.4 + 0.4 * torch.randn_like(values)  # Flat attention would hide positions.
        elif "norm" in name and values.dim() == 1:
            values += 0.3 * torch.randn_like(values)
        elif values.dim() < 2 or name.endswith("_bias"):
            values += 0.1 * torch.randn_like(values)
        elif "embed_tokens" in name:
            values.normal_(std=0.15)  # Many models use this matrix for their logits too.
        else:
            inputs = values.shape[-1] if "experts" in name else values[0].numel()
            values.normal_(std=inputs**-0.5)
        if name.endswith("A_log"):
            values.uniform_(-5, -2)  # Lets linear attention remember more than the last few tokens.
        values *= next((scale for end, scale in scales.items() if name.endswith(end)), 1)


def _attend_to_self(model: Any) -> None:
    """Have one query head of each group give its own token about half of its attention.

    Otherwise a single token that is missing from the KV cache would hardly change an answer.
    """
    for layer in model.modules():
        if getattr(layer, "num_key_value_groups", 1) > 1:
            keys = layer.k_proj.weight.data.unflatten(0, (-1, layer.head_dim))
            queries = layer.q_proj.weight.data.unflatten(0, (len(keys), -1))[:, : layer.head_dim]
            keys += queries * (keys.std() / queries.std() * 3.5 / layer.head_dim**0.5)
