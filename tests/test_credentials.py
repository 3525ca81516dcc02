"""What counts as a secret, and that other text stays as it is."""

import json
import logging
import random
import string
import subprocess
from urllib.parse import unquote, urlsplit

import pytest

from rocmbuild import credentials, process, settings
from rocmbuild.credentials import redact
from rocmbuild.sources.git import _with_login_apart
from tests.serving.kit import alone, run  # noqa: F401

HOSTS = ("mirror.example.org", "127.0.0.1:8080", "localhost", "[::1]:81")


def passwords(symbols):
    pick = random.Random(0)
    for _ in range(300):
        parts = pick.choices([*symbols, *string.digits, "zq"], k=pick.randrange(1, 9))
        yield pick.choice(HOSTS), "".join(parts).replace("//", "/1/") + "zq"


def test_a_password_with_any_symbols_is_masked_and_the_address_is_kept():
    for host, password in passwords("/@:?#'\"&=+%!;,\\"):
        said = redact(f"Can't reach https://me:{password}@{host}/simple/: no answer.")
        assert said == f"Can't reach https://****@{host}/simple/: no answer.", password


def test_a_password_as_it_was_typed_reaches_the_server_whole():
    for host, password in passwords("/@:?#'\"&=+!; \\"):
        address = urlsplit(
            settings.load({"torch-index": f"https://me:{password}@{host}/s"}).torch_index
        )
        assert (address.netloc.split("@")[1], address.path) == (host, "/s/")
        assert unquote(address.password) == password


@pytest.mark.parametrize(
    "text",
    [
        "https://zq@host.example/repo.git@main",
        "https://me:z/zq@gitserver/repo.git@main",
        "ssh://git:zq@host.example/repo.git",
        "the proxy me:zq@proxy:3128 refuses",
        "/home/me/https:/me:zq@host.example/pylock.toml",
        "https://host.example/house/SHA256SUMS?sv=1&anything=zq answered 403",
        "https://host.example/a.whl?zq#sha256=00",
        "Max retries exceeded with url: /a.whl?x=zq (Caused by",
        "https://a.example/,https://me:zq@b.example/",
        "non-default args: {'port': 1, 'api_key': ['zq', 'zq2'], 'hf_token': 'zq'}",
        "Config(host='h', password='zq')",
        '{"outer": {"accessKey": "z\\"zq"}}',
        '"{\\"secret\\": \\"zq\\"}"',
        "Authorization: Bearer sk-zq345678",
        "hf_zq" + "a" * 32,
    ],
)
def test_a_secret_is_masked_by_its_form(text):
    assert "zq" not in redact(text) and redact(redact(text)) == redact(text)


@pytest.mark.parametrize(
    "text",
    [
        "http://gitserver:3000/vllm.git@john.doe/fix",
        "https://github.com/vllm-project/vllm.git@v0.22.0",
        "https://feeds.example.org/_packaging/feed@Local/simple/",
        "git@github.com:me/vllm.git@main and ssh://git@host.example/vllm.git",
        "ubuntu:24.04@sha256:00ff",
        'HF_TOKEN="${HF_TOKEN:?}" vllm',
        "return a/b?c:d; // Did you mean /opt/rocm?",
        '{"eos_token": "<|im_end|>", "max_tokens": "5", "keyfile": "/k"}',
        "Send the header Authorization: Bearer KEY.",
    ],
)
def test_other_text_stays(text):
    assert redact(text) == text


def test_a_key_that_is_a_plain_word_is_masked_only_in_the_output_of_a_program_that_got_it():
    credentials.remember({"VLLM_API_KEY": "rocmbuild"}, ["--no-key", "qwen3.5-9b"])
    text = "/opt/rocmbuild/bin serves qwen3.5-9b with rocmbuild"
    assert redact(text) == text
    said = process.Task().run(["sh", "-c", f"echo {text}"], env={"VLLM_API_KEY": "rocmbuild"}).tail
    assert said == "/opt/rocmbuild/bin serves qwen3.5-9b with ****"


def test_a_command_line_is_masked_and_can_be_restored():
    config = json.dumps({"url": "http://h/x?token=zq", "extra": {"password": "zq"}, "n": 1})
    words = ["--a", config, "--header", "X=zq1", "Y=zq2", "--b.secret=zq", "--seed", "1"]
    shown, variables = credentials.set_aside(words)
    assert "zq" not in str(shown) and shown[-2:] == ["--seed", "1"]
    assert json.loads(shown[1]) == {"url": "http://h/x?****", "extra": {"password": "****"}, "n": 1}
    assert credentials.restored(shown, variables[credentials.SET_ASIDE]) == words
    assert credentials.set_aside(words[-2:]) == (words[-2:], {})


@pytest.mark.parametrize(
    ("login", "wanted"), [("me:a%2F%5Cn$x", ("me", "a/\\n$x")), ("token", ("token", ""))]
)
def test_git_gets_a_login_for_that_host_alone_and_not_on_its_command_line(login, wanted, tmp_path):
    words, variables = _with_login_apart(["fetch", f"https://{login}@host.example/vllm.git"])
    assert words[-1] == "https://host.example/vllm.git" and login not in str(words)
    env = {"HOME": str(tmp_path), "GIT_CONFIG_NOSYSTEM": "1", "GIT_TERMINAL_PROMPT": "0"}

    def fill(host):
        command, question = ["git", *words[:-2], "credential", "fill"], f"url=https://{host}/\n"
        done = subprocess.run(
            command, input=question, env=env | variables, text=True, capture_output=True
        )
        return done.stdout.splitlines()[2:]

    assert fill("host.example") == [f"username={wanted[0]}", f"password={wanted[1]}"]
    assert fill("other.example") == []


def test_a_librarys_log_message_is_masked(caplog):
    assert run("matrix").exit_code == 0
    logging.getLogger("library").warning("Retrying %s", "https://cdn.example/a?Signature=zq")
    assert caplog.messages == ["Retrying https://cdn.example/a?****"]


def test_a_patch_address_in_a_variable_keeps_the_colons_of_its_query(monkeypatch):
    address = "https://host.example/a.patch?se=2027-01-01T00:00:00Z&sig=zq"
    monkeypatch.setenv("ROCMBUILD_PATCH", f"{address}:/b.patch")
    assert settings.load({}).patch == (address, "/b.patch")
