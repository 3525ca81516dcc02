"""Who can reach a server. tests/slow/test_closed_server.py asks a real server from outside."""

import asyncio
import importlib.util
import random
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from rocmbuild import files
from rocmbuild.shipped import guard_folder
from tests.serving import standin_server
from tests.serving.kit import alone, ask, checkpoint, dry, program, value  # noqa: F401

_SPEC = importlib.util.spec_from_file_location("guard", guard_folder() / "rocmbuild_guard.py")
middleware = importlib.util.module_from_spec(_SPEC)
_SPEC.loader.exec_module(middleware)
GUARD = "rocmbuild_guard.Guard"
BEYOND = [
    ["--host", "0.0.0.0"],
    ["--", "--host=::"],
    ["--", "--ho", "192.0.2.1"],
    ["--", "--host="],
]


def status(path="/v1/models", method="GET", origins=(), keys=None, kind="http", **headers):
    """Return the status that the guard answers with, or 200 if the request reaches vLLM."""
    sent = []

    async def vllm(*_):
        sent.append({"status": 200})

    async def send(message):
        sent.append(message)

    flags = SimpleNamespace(allowed_origins=list(origins), api_key=keys)
    headers = {"host": "127.0.0.1:8000"} | {n.replace("_", "-"): v for n, v in headers.items()}
    scope = {
        "type": kind,
        "path": path,
        "server": ("::ffff:192.0.2.1", 8000),
        "app": SimpleNamespace(state=SimpleNamespace(args=flags)),
        "headers": [(name.encode(), text.encode()) for name, text in headers.items()],
    } | ({"method": method} if kind == "http" else {})
    asyncio.run(middleware.Guard(vllm)(scope, None, send))
    return sent[0].get("status", sent[0].get("type"))


def test_with_a_key_only_the_health_check_is_open(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "right")
    chance = random.Random(1)
    parts = ["", "health", "v1", "..", "invocations", "metrics", "later", "health;", "%2f", "ping"]
    wrong = ["", "Bearer", "Bearer ", "Bearer righ", "Bearer rightt", "Basic right", "Bearer é"]
    for _ in range(300):
        path = "/" + "/".join(chance.choices(parts, k=chance.randint(1, 3)))
        method = chance.choice(["GET", "HEAD", "POST", "PUT", "DELETE", "OPTIONS"])
        is_open = path == "/health" and method in ("GET", "HEAD")
        assert status(path, method, authorization=chance.choice(wrong)) == (200 if is_open else 401)
        assert status(path, method, authorization="bearer right", host="any.example") == 200
    assert status("/health", kind="websocket") == "websocket.close"
    assert status("/v1/realtime", kind="websocket", authorization="Bearer right") == 200


def test_the_keys_of_a_config_file_count_as_they_do_in_vllm(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "a")
    given = [status("/metrics", keys=["b", "c"], authorization=f"Bearer {key}") for key in "abc"]
    assert given == [401, 200, 200]


@pytest.mark.parametrize(
    ("headers", "expected"),
    [
        *(
            ({"host": h}, 200)
            for h in ("LocalHost:9", "[::1]:8", "0.0.0.0", "192.0.2.1:80", "mine.")
        ),
        *(
            ({"host": h}, 403)
            for h in ("evil.example", "127.0.0.1.evil.example", "192.0.2.2", "[", "")
        ),
        ({"origin": "http://127.0.0.1:8000"}, 200),
        *(({"origin": o}, 403) for o in ("https://evil.example", "http://127.0.0.1:3000", "null")),
        ({"host": "evil.example", "origin": "http://evil.example"}, 403),
        *(({"sec_fetch_site": site}, 403) for site in ("cross-site", "same-site")),
        ({"sec_fetch_site": "none"}, 200),
        ({"origin": "https://friend.example", "sec_fetch_site": "cross-site"}, 200),
    ],
)
def test_with_no_key_a_foreign_host_or_page_is_refused(headers, expected, monkeypatch):
    monkeypatch.setenv("ROCMBUILD_GUARD_HOSTS", "mine")
    for path in ("/health", "/v1/completions"):
        assert status(path, origins=["https://friend.example"], **headers) == expected


@pytest.mark.parametrize("keys", [None, ["key"]])
def test_only_an_allowed_page_gets_an_answer_to_its_preflight(keys):
    asks = {"method": "OPTIONS", "access_control_request_method": "POST", "keys": keys}
    assert status(origin="https://a.example", **asks) == 403
    assert status(origin="https://a.example", origins=["https://a.example"], **asks) == 200


@pytest.mark.parametrize("more", [[], ["--force"], ["--service"], ["--container", "--force"]])
@pytest.mark.parametrize("where", BEYOND)
def test_beyond_loopback_nothing_starts_without_a_key(where, more, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", " \n")
    answer = dry("a/b", *more, *where)
    assert answer["code"] == 2 and answer["checks"]["exposure"]["status"] == "fail"
    assert "VLLM_API_KEY=" in answer["error"]["fix"] and "--no-key" in answer["error"]["fix"]


def test_beyond_loopback_a_key_or_a_proxy_will_do(monkeypatch):
    proxied = dry("a/b", "--host=0.0.0.0", "--no-key", "--allow-host=https://LLM.example:443/v1")
    assert proxied["code"] == 0 and proxied["checks"]["exposure"]["status"] == "warn"
    assert proxied["env"]["ROCMBUILD_GUARD_HOSTS"] == "0.0.0.0 llm.example"
    monkeypatch.setenv("VLLM_API_KEY", "key")
    assert dry("a/b", "--host=0.0.0.0")["checks"]["exposure"]["status"] == "ok"
    assert dry("a/b", "--host=0.0.0.0", "--no-key")["code"] == 2


@pytest.mark.parametrize(
    ("more", "env"),
    [
        (["--container"], {}),
        ([], {"VLLM_USE_RUST_FRONTEND": "1"}),
        (["--", "--grpc"], {}),
        (["--", "--config", "flags.yaml"], {}),
    ],
)
def test_a_server_that_may_be_unguarded_stays_on_loopback_unless_forced(more, env, monkeypatch):
    Path("flags.yaml").write_text("grpc: true\n")
    for name, text in (env | {"VLLM_API_KEY": "key"}).items():
        monkeypatch.setenv(name, text)
    assert dry("a/b", *more)["code"] == 0
    refused, forced = (dry("a/b", "--host=0.0.0.0", *f, *more) for f in ([], ["--force"]))
    assert refused["code"] == 3 and refused["checks"]["guard"]["status"] == "fail"
    assert forced["code"] == 0 and forced["checks"]["exposure"]["status"] == "warn"


def test_the_rust_front_end_needs_a_key_even_on_loopback(monkeypatch):
    monkeypatch.setenv("VLLM_USE_RUST_FRONTEND", "1")
    answer = dry("a/b")
    assert answer["code"] == 3 and GUARD not in answer["argv"]


def test_the_users_flags_and_variables_dont_remove_the_guard(monkeypatch):
    Path("rocmbuild.toml").write_text('[[recipe]]\nname="r"\nmodel="a/b"\nenv.PYTHONPATH="/mine"')
    monkeypatch.setenv("VLLM_HOST_IP", "192.0.2.1")
    answer = dry("r", "--", "--middleware", "my.Own")
    assert "--middleware my.Own --middleware " + GUARD in " ".join(answer["argv"])
    assert answer["env"]["PYTHONPATH"] == f"{guard_folder()}:/mine"
    assert answer["env"]["VLLM_HOST_IP"] == "127.0.0.1"
    two = dry("r", "--", "--nnodes=2", "-pp=2", "--master-addr=192.0.2.1")
    assert two["env"]["VLLM_HOST_IP"] == "192.0.2.1"
    assert dry("r", "--", "--kv-events-config={}")["checks"]["guard"]["status"] == "warn"


@pytest.mark.parametrize("where", [[], ["--container"]])
def test_pages_media_and_statistics_are_closed_until_a_flag_opens_them(where):
    def settings(*more):
        answer = dry("a/b", *where, *more)
        env = answer["env"] | dict(word.split("=", 1) for word in answer["argv"] if "=" in word)
        return answer, env["VLLM_NO_USAGE_STATS"], env.get("VLLM_MEDIA_URL_ALLOW_REDIRECTS")

    closed, no_stats, redirects = settings()
    assert (value(closed, "--allowed-origins"), no_stats, redirects) == ("[]", "1", "0")
    assert value(closed, "--allowed-media-domains").startswith("NONE:")
    pasted = "--allow-origin=HTTPS://Chat.example:443/c/1", "--allow-media=http://A.example/x.png"
    opened, no_stats, redirects = settings(*pasted, "--usage-stats")
    assert value(opened, "--allowed-origins") == '["https://chat.example"]'
    assert (value(opened, "--allowed-media-domains"), no_stats, redirects) == (
        "a.example",
        "0",
        "0",
    )
    anywhere, _, redirects = settings("--allow-media=*")
    assert "--allowed-media-domains" not in anywhere["argv"] and redirects is None


@pytest.mark.parametrize(
    "flag", ["--allow-origin=localhost:3000", "--allow-media=*.example", "--allow-host=*"]
)
def test_a_name_that_would_never_match_is_refused(flag):
    answer = dry("a/b", flag)
    assert answer["code"] == 2 and flag.replace("=", " ") in answer["error"]["message"]


def test_a_container_gets_a_key_that_looks_like_a_path(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "/abc+")
    monkeypatch.setenv("HF_TOKEN", "~abc")
    assert {"VLLM_API_KEY", "HF_TOKEN"} <= set(dry("a/b", "--container")["argv"])


def test_a_containers_entry_point_adds_the_guard_to_the_images_own_path(tmp_path):
    argv = dry("a/b", "--container")["argv"]
    inside = Path(argv[argv.index("--entrypoint") + 1])
    assert f"{guard_folder()}:{inside.parent}:ro" in argv and GUARD in argv
    program(tmp_path / "bin/vllm", "print(os.environ['PYTHONPATH'], sys.argv[1:])")
    env = {"PATH": str(tmp_path / "bin"), "PYTHONPATH": "/image"}
    said = subprocess.check_output([guard_folder() / inside.name, "a b"], env=env, text=True)
    assert said == f"{guard_folder()}:/image ['serve', 'a b']\n"


def test_the_environments_own_sitecustomize_still_runs(tmp_path):
    files.write(tmp_path / "own/sitecustomize.py", "print('own')")
    env = {"PYTHONPATH": f"{guard_folder()}:{tmp_path / 'own'}"}
    assert subprocess.check_output([sys.executable, "-Bc", ""], env=env, text=True) == "own\n"


def test_a_trial_is_guarded_and_on_loopback_whatever_the_host():
    folder = checkpoint("m", {"architectures": ["Model"], "num_hidden_layers": 2})
    ask("serve", folder, "--trial", "--arch=gfx1151", "--host=0.0.0.0", standin_server.install({}))
    [start] = standin_server.starts()
    assert GUARD in start["words"] and "--host 127.0.0.1" in start["words"]


def test_a_variable_that_asks_for_no_statistics_gets_none(monkeypatch):
    monkeypatch.setenv("VLLM_NO_USAGE_STATS", "true")
    assert dry("a/b")["env"]["VLLM_NO_USAGE_STATS"] == "1"


def test_a_config_file_can_open_what_a_flag_can():
    Path("flags.yaml").write_text("""allowed-origins: '["https://a.example"]'\nnnodes: 2\n""")
    answer = dry("a/b", "--force", "--", "--config", "flags.yaml")
    assert value(answer, "--allowed-origins") == '["https://a.example"]'
    assert "VLLM_HOST_IP" not in answer["env"]
