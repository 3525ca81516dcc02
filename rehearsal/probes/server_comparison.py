"""Ask a running server for its log-probabilities, and ask transformers for the same."""

import json
import urllib.request
from pathlib import Path
from typing import Any

from twin_model import Reference

_LOGPROBS = {
    **dict.fromkeys(("logprobs", "return_token_ids", "return_tokens_as_token_ids"), True),
    "top_logprobs": 5,
    "max_tokens": 8,
    "ignore_eos": True,
}
_LENGTH = {"length": _LOGPROBS["max_tokens"]}


def probe(architecture: str, folder: str, url: str, bodies: str) -> dict[str, object]:
    """Return a comparison for each of the chat requests in the file `bodies`, by its kind."""
    reference, compared = Reference(architecture, Path(folder)), {}
    for kind, body in json.loads(Path(bodies).read_text()).items():
        if architecture == "GptOssForCausalLM":
            compared[kind] = _compare_completion(reference, url, body)
            continue
        reply = _post(f"{url}/v1/chat/completions", body | _LOGPROBS)
        (choice,) = reply["choices"]
        listed = [
            {int(one["token"].partition(":")[2]): one["logprob"] for one in step["top_logprobs"]}
            for step in choice["logprobs"]["content"]
        ]
        content = body["messages"][0]["content"]
        if kind == "text":
            inputs = reference.chat(content)
        else:
            inputs = reference.chat(content[1]["text"], kind, content[0][f"{kind}_url"]["url"])
        ids = reply["prompt_token_ids"], choice["token_ids"]
        compared[kind] = reference.compare(inputs, *ids, listed) | _LENGTH
    return compared


def _compare_completion(reference: Reference, url: str, chat: dict[str, Any]) -> object:
    """For gpt-oss, vLLM writes a chat's prompt itself, with today's date and not by a template."""
    prompt = chat["messages"][0]["content"]
    body = _LOGPROBS | {"model": chat["model"], "prompt": prompt, "temperature": 0, "logprobs": 5}
    (choice,) = _post(f"{url}/v1/completions", body)["choices"]
    steps = choice["logprobs"]["top_logprobs"]
    listed = [{int(token.partition(":")[2]): n for token, n in top.items()} for top in steps]
    ids = choice["prompt_token_ids"], choice["token_ids"]
    return reference.compare(reference.text(prompt), *ids, listed) | _LENGTH


def _post(url: str, body: dict[str, Any]) -> Any:
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(url, json.dumps(body).encode(), headers)
    with urllib.request.urlopen(request) as reply:
        return json.load(reply)
