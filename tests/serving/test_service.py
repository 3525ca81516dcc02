"""serve --service, with a stand-in for systemctl and the real systemd-analyze."""

import os
import subprocess
from pathlib import Path

import pytest

from rocmbuild import files
from rocmbuild.serving import service
from tests.models import standin_hub
from tests.serving.kit import alone, ask, build_of, checkpoint, free_port, program, run  # noqa: F401

UNIT = Path("home/.config/systemd/user/rocmbuild-qwen3.5-9b.service")
VARIABLES = Path("home/.config/rocmbuild/rocmbuild-qwen3.5-9b.env")
SYSTEMCTL = """
print(*sys.argv[2:], file=open("asked", "a"))
sys.exit("Failed to connect to bus" if os.path.exists("no-bus") else 0)
"""


@pytest.fixture(autouse=True)
def systemctl(alone, tmp_path, monkeypatch):  # noqa: F811
    program(tmp_path / "bin/systemctl", SYSTEMCTL)
    build_of("0.22.0", knows=["Qwen3_5ForConditionalGeneration"])
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")


def install(*more):
    return ask("serve", "qwen3.5-9b", "--service", "--arch=gfx1151", "--venv=v", *more)


def test_a_service_is_enabled_and_started_with_its_secrets_apart_and_removed_again(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", 'SECRET1"$x')
    answer = install("--port", free_port(), "--", "--api-key", "SECRET2", "--seed", "1")
    assert answer["code"] == 0 and "SECRET" not in UNIT.read_text() + str(answer)
    assert UNIT.read_text().count(" -- --seed 1\n") == 1 and "--service " not in answer["unit"][60:]
    assert VARIABLES.stat().st_mode & 0o777 == 0o600
    assert {r'HF_TOKEN="SECRET1\"\$x"', 'VLLM_API_KEY="SECRET2"'} < {
        *VARIABLES.read_text().split("\n")
    }
    assert {f"enable {UNIT.name}", f"restart {UNIT.name}"} < {
        *Path("asked").read_text().split("\n")
    }
    assert ask("serve", "Qwen3.5-9B", "--remove-service")["code"] == 0
    assert not UNIT.exists() and not VARIABLES.exists()
    assert f"disable --now {UNIT.name}" in Path("asked").read_text()
    assert ask("serve", "qwen3.5-9b", "--remove-service")["code"] == 2


def test_systemd_accepts_the_unit_whatever_the_flags_hold(tmp_path):
    def verify(text):
        files.write(tmp_path / UNIT.name, text)
        env = os.environ | {"XDG_RUNTIME_DIR": str(tmp_path)}
        command = ["systemd-analyze", "--user", "verify", tmp_path / UNIT.name]
        done = subprocess.run(command, env=env, capture_output=True, text=True)
        return done.returncode, [line for line in done.stderr.splitlines() if UNIT.name in line]

    odd = ("--", "--chat-template", 'a "b"\n%z $HOME \\', ";")
    text = run("serve", "qwen3.5-9b", "--service", "--dry-run", "--arch=gfx1151", *odd).stdout
    assert verify(text) == (0, []) and "\nRestart=on-failure\n" in text
    assert verify(text.replace("%%z", "%z"))[1]
    assert not Path("home").exists() and not Path("asked").exists()


def test_the_unit_has_only_the_host_of_a_pasted_address():
    pasted = "https://me:SECRET1@a.example/x.png?sig=SECRET2"
    flags = [f"--allow-{what}={pasted}" for what in ("host", "origin", "media")]
    assert install("--port", free_port(), *flags, "--allow-media=*")["code"] == 0
    kept = ("--allow-host=a.example", "--allow-origin=https://a.example", '"--allow-media=*"')
    assert "SECRET" not in UNIT.read_text()
    assert {*kept, "--allow-media=a.example"} < {*UNIT.read_text().split()}


def test_the_unit_repeats_the_typed_options_but_not_those_for_this_run():
    typed = "--port=8123", "--allow-host=a", "--allow-host=b", "--untuned", "--no-offline"
    unit = install("--dry-run", *typed)["unit"]
    words = unit.partition(" serve qwen3.5-9b --work-dir=")[2].partition("\n")[0].split()[1:]
    assert sorted(words) == sorted([*typed, "--arch=gfx1151", "--venv=v"])


def test_lingering_that_is_off_is_warned_of(monkeypatch):
    monkeypatch.setenv("LOGNAME", "me")
    assert "loginctl enable-linger" in install("--dry-run")["said"]
    files.write(Path("host/var/lib/systemd/linger/me"), "")
    assert "enable-linger" not in install("--dry-run")["said"]


def test_without_a_user_manager_nothing_is_written():
    Path("no-bus").touch()
    answer = install()
    assert answer["code"] == 3 and "Failed to connect" in answer["error"]["message"]
    assert not UNIT.exists() and not VARIABLES.exists()


def test_a_unit_of_the_users_own_is_left_alone():
    files.write(UNIT, "[Unit]\n")
    assert install()["code"] == ask("serve", "qwen3.5-9b", "--remove-service")["code"] == 2
    assert UNIT.read_text() == "[Unit]\n"


def test_use_restarts_only_the_services_that_serve_the_current_build(tmp_path):
    for name, follows in (("a", tmp_path / "work"), ("b", tmp_path / "other"), ("c", None)):
        unit = service.named(name)
        files.write(unit.unit_file, unit.unit(["/bin/true"], tmp_path, follows))
    assert service.restart_followers(tmp_path / "work") == ["rocmbuild-a.service"]
    assert Path("asked").read_text().endswith("try-restart rocmbuild-a.service\n")
    assert "X-FollowsCurrentBuildOf=none" in install("--dry-run")["unit"]


def test_models_with_the_same_last_name_get_their_own_services():
    assert len({service.named(model) for model in ("a/M", "b/M", "/a/M", "/b/M")}) == 4
    assert service.named("./m/") == service.named(str(Path("m").absolute()))


def test_without_systemd_the_error_says_what_to_do_instead(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path / "empty"))
    answer = install("--port", free_port())
    assert answer["code"] == 3 and "ExecStart" in answer["error"]["fix"] and not UNIT.exists()
    assert "linger" not in answer["said"] and "ExecStart=" in install("--dry-run")["unit"]


def test_a_rocmbuild_that_runs_from_a_cache_is_warned_of(tmp_path, monkeypatch):
    assert "cache is cleared" not in install("--dry-run")["said"]
    monkeypatch.setattr("sys.prefix", str(tmp_path / "home/.cache/uv/archive"))
    assert "cache is cleared" in install("--dry-run")["said"]


def test_a_service_keeps_its_key_until_told_otherwise(monkeypatch):
    where = "--host=0.0.0.0", f"--port={free_port()}"
    monkeypatch.setenv("VLLM_API_KEY", 'a"$b\\')
    assert install(*where)["code"] == 0
    line = next(line for line in VARIABLES.read_text().split("\n") if "VLLM_API_KEY" in line)
    monkeypatch.setenv("VLLM_API_KEY", "")
    assert install(*where)["checks"]["exposure"]["status"] == "ok" and line in VARIABLES.read_text()
    monkeypatch.delenv("VLLM_API_KEY")
    assert install()["code"] == 0 and line in VARIABLES.read_text()
    assert install(*where, "--no-key")["code"] == 0 and "API_KEY" not in VARIABLES.read_text()


def test_a_service_never_gives_up_and_never_updates_by_itself(monkeypatch):
    with standin_hub.hub(checkpoint("on-hub", model=0), monkeypatch):
        assert install("--update")["code"] == 0
    assert "\nStartLimitIntervalSec=0\n" in UNIT.read_text() and "--update" not in UNIT.read_text()


def test_the_suggested_test_can_send_the_key(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "key")
    assert "--key-over-http" not in install(f"--port={free_port()}")["said"]
    assert "--key-over-http" in install("--host=192.0.2.1")["said"]  # The service has its port.
