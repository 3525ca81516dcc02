"""The command line of scripts/rehearse, as far as it goes without making a root."""

import contextlib
import importlib.util
import re
from types import SimpleNamespace

import pytest

from rehearsal import command, released
from rehearsal.machine import entry
from rehearsal.scenarios import models
from rocmbuild import files
from tests.user import CHECKOUT


@pytest.mark.parametrize("name", command.SCENARIOS)
def test_each_scenario_is_listed_and_has_its_own_help(name, capsys):
    for words, shown in ((["--help"], f"\n  {name} "), ([name, "-h"], f"scripts/rehearse {name} ")):
        with pytest.raises(SystemExit) as stop:
            command.main(words)
        assert stop.value.code == 0 and shown in capsys.readouterr().out


def test_with_no_scenario_other_flags_go_to_rocmbuild_and_a_command_stays_whole():
    run = ["rocmbuild", "serve", "models", "--host", "::", "--", "--enforce-eager"]
    _, options = command.parse(["--name", "models", "--host=no-rocm", "--run", *run])
    assert (options.scenario, options.host) == ("build", "no-rocm")
    assert (options.more, options.run) == (["--name", "models"], run)


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("modles", "A scenario comes first"),
        ("--host no-rocm models", "A scenario comes first"),
        ("models other", "other is none of"),
        ("twins --venv missing", "missing has no vLLM"),
        ("rebuilds --quick", "unrecognized arguments: --quick"),
        ("--run", "needs a command"),
    ],
)
def test_a_mistake_is_named_before_anything_is_made(words, said, capsys):
    with pytest.raises(SystemExit):
        command.parse(words.split())
    assert said in capsys.readouterr().err


def test_a_scenario_gets_the_same_flags_inside_the_root(tmp_path, monkeypatch):
    def run_in_root(argv):
        return command.main(argv[argv.index("rehearsal") + 1 :])

    def prepared(options, vllm):
        seen.append((options.host, vllm))
        return contextlib.nullcontext(SimpleNamespace(run=run_in_root))

    seen = []
    files.write(tmp_path / "first/bin/vllm", "")
    files.point(tmp_path / "current", tmp_path / "first")
    monkeypatch.delenv("ROCMBUILD_WORK_DIR", raising=False)
    monkeypatch.setattr(entry, "prepared", prepared)
    monkeypatch.setattr(models, "run", lambda options: seen.append((options.names, options.venv)))
    flags = ["--host=no-rocm", "--vllm=0.36.0", f"--work-dir={tmp_path}"]
    assert command.main(["models", *flags, "smollm2"]) == 0
    assert seen == [("no-rocm", "0.36.0"), (["smollm2"], tmp_path / "first")]


def test_each_step_of_releases_gets_the_torch_that_it_needs():
    assert command.parse(["releases", "bisect", "refs"])[1].torch_series == ["newest"]


def test_each_module_that_is_named_in_a_string_exists():
    texts = [file.read_text() for file in (CHECKOUT / "rehearsal").rglob("*.py")]
    names = {name for text in texts for name in re.findall(r'"(rehearsal\.[\w.]+)"', text)}
    assert names and [name for name in names if not importlib.util.find_spec(name)] == []


def test_a_release_that_git_lacks_is_an_error(tmp_path):
    with pytest.raises(LookupError, match="unshallow"):
        released.command(tmp_path, "0" * 40)
