"""What the two releases of rocmbuild stored opens whole. Each release is run from git's history."""

import ast
import json
import re
import shutil
import subprocess
import tomllib
from contextlib import contextmanager
from pathlib import Path

import msgspec
import pytest
import tomli_w

from rocmbuild import files, stored
from rocmbuild.builds.record import BuildRecord
from rocmbuild.checks import Check, known_faults, models_of, verdict_of
from rocmbuild.file_stamps import Snapshot
from rocmbuild.kernels import families
from rocmbuild.verify import faults
from rocmbuild.wheels import metadata, write
from tests import world as worlds
from tests.data.hosts.builder import write_host
from tests.server import Server
from tests.serving import standin_server
from tests.serving.kit import answering, checkpoint, program
from tests.serving.test_bench import MODELS, VLLM
from tests.user import CHECKOUT, User, released_program

FIRST, SECOND = "985f356", "759aee6"
MINICPM = "MiniCPMV4_6ForConditionalGeneration"
PATCHED, STOCK = (f"0.22.0+rocm7.2.gfx1151{kind}.b0123456789" for kind in ("", ".stock"))
SETTINGS = {
    "arch": ["gfx1150", "gfx1151"],
    "rocm": "7.13",
    "torch": "nightly",
    "torch-index": "http://127.0.0.1:1/simple/",
    "triton": "source",
    "triton-git": "file:///triton@main",
    "vllm": "0.22.0",
    "patch": ["my.patch"],
    "with": ["soundfile"],
    "python": "3.13",
    "exclude-newer": "2026-05-01",
    "jobs": 3,
    "check-model": ["LlamaForCausalLM"],
    **{name: f"my-{name}" for name in ("lock", "out", "venv", "work-dir", "cache-dir")},
    **dict.fromkeys(("flash-attn", "stock", "all-kernels", "editable", "debug"), True),
    **dict.fromkeys(("upgrade", "offline", "bundle"), True),
    "stack": [{"rocm": "9.0", "compiler": "sdk", "archs": ["gfx1151"], "index": "file:///index"}],
    "recipe": [{"name": "mine", "model": "a/b", "flags": {"max-model-len": 8}}],
}
SECOND_SETTINGS = {
    "rust": True,
    "only-for": ["qwen3.5-4b"],
    "attention-for": ["qwen3.5-9b"],
    "without": ["soundfile"],
    "upgrade-source": True,
    "skip-gpu-test": ["graph"],
}
SHOW_SETTINGS = """import json, msgspec
from rocmbuild import settings
print(json.dumps(msgspec.to_builtins(settings.load({}), enc_hook=str)))
"""


class Upgrader(User):
    """A user who has both the release of `commit` and today's rocmbuild."""

    def __init__(self, home, server, commit, release):
        super().__init__(home, server)
        self.commit, self.release = commit, release
        self.env["HF_HUB_OFFLINE"] = "1"

    @contextmanager
    def before_the_upgrade(self):
        self.program = self.release
        yield
        del self.program


@pytest.fixture(scope="module", params=[FIRST, SECOND])
def release(request, tmp_path_factory):
    return request.param, released_program(request.param, tmp_path_factory.mktemp("release"))


@pytest.fixture
def newcomer(release, server, tmp_path, monkeypatch):
    """A user who has built nothing."""
    user = Upgrader(tmp_path / "home", server, *release)
    monkeypatch.chdir(user.home)
    return user


@pytest.fixture(scope="module")
def built(release, world, tmp_path_factory):
    """Make three builds and an install with the release, and keep a copy of the home folder."""
    with Server(world) as server:
        user = Upgrader(tmp_path_factory.mktemp("built") / "home", server, *release)
        index = shutil.copytree(world / "public", user.home / "index")
        user.env["UV_DEFAULT_INDEX"] = (index / "simple").as_uri()
        upstream = worlds.repository(user.home / "upstream", user.folder())
        user.from_git = [f"--vllm=file://{upstream}@main"]
        if user.commit == SECOND:
            user.from_git += ["--only-for=minicpm-v-4.6", "--without=soundfile"]
        with user.before_the_upgrade():
            user.linked = user.build("--venv", "prod", *user.answering(50))
            user.of_git = user.build(*user.from_git)
            user.current = user.build()
            user.run("install", user.out, "--venv", "env", "--work-dir", "for-install")
        # Both sources move on, so that only what was stored can hold a build at its versions.
        write.make(index, "xgrammar", "2")
        worlds.write_pages(index)
        (upstream / "csrc/base.h").write_text("constexpr long kBase = 0;\n")
        worlds.git(upstream, "commit", "-qam", "Newer")
        subprocess.run(["cp", "-a", user.home, user.home.with_name("copy")], check=True)
        yield user


@pytest.fixture
def veteran(built):
    """The user of `built`, whose home folder is as the release left it."""
    yield built
    files.remove(built.home)
    subprocess.run(["cp", "-a", built.home.with_name("copy"), built.home], check=True)


def pins(lock):
    return {p["name"]: p["version"] for p in tomllib.loads(lock.read_text())["packages"]}


def results(checks):
    return [(check["id"], check["status"], check["detail"]) for check in checks]


@pytest.mark.long
def test_a_work_folder_lists_its_builds_and_keeps_its_locks_commits_and_links(veteran):
    before = Snapshot.below(veteran.work)
    current, of_git, linked = veteran.builds().values()
    assert Snapshot.below(veteran.work) == before
    assert [one["current"] for one in (current, of_git, linked)] == [True, False, False]
    assert current["venv"] == veteran.current.json["venv"]
    assert results(current["checks"]) == results(veteran.current.json["checks"])
    assert (linked["venv"], linked["patches"]) == (veteran.linked.json["venv"], ["50.patch"])
    veteran.run("verify")
    veteran.run("use", linked["id"])
    assert veteran.answer() == 50
    veteran.run("use", "previous")

    again = veteran.build()
    assert "resolve" not in again.ran and current["id"] == (again.json["replaced"] or again.id)
    assert veteran.build(*veteran.from_git).json["build"]["commit"] == of_git["commit"]
    veteran.run("clean")
    assert veteran.answer(veteran.home / "prod") == 50
    veteran.run("clean", "--all")
    assert not [*veteran.work.glob("envs/*"), *veteran.work.glob("trees/*")]


@pytest.mark.long
def test_a_wheelhouse_installs_into_an_environment_of_the_release(veteran):
    listed = veteran.run("wheelhouse", "--json").json["builds"]
    assert [one["id"] for one in listed] == [one["id"] for one in veteran.builds().values()]
    install = ("install", veteran.out, "--json", "--venv", "env")
    assert not veteran.run(*install).json["changed"]
    files.write(notes := veteran.home / "env/notes.txt", "mine")
    veteran.run(*install, "--build", listed[-1]["full_name"])
    assert (veteran.answer(veteran.home / "env"), notes.read_text()) == (50, "mine")
    assert len([*veteran.home.glob("env/lib/*/site-packages/vllm-*")]) == 1


@pytest.mark.long
def test_a_lock_gives_the_same_packages_in_a_new_work_folder(veteran):
    lock = Path(shutil.copy(veteran.out / "pylock.toml", veteran.home))
    veteran.build("--lock", lock, "--work-dir", "another", "--out", "second")
    ours = {"vllm": "", "amdsmi": ""}  # rocmbuild makes these wheels itself.
    assert pins(veteran.home / "second/pylock.toml") | ours == pins(lock) | ours


@pytest.mark.long
def test_a_build_record_and_the_lists_in_a_wheel_keep_every_field(built):
    venv = Path(built.of_git.json["venv"])
    (info,) = venv.glob("lib/*/site-packages/vllm-*.dist-info")
    modules, kernels = metadata.installed_modules(info), families.installed_kernels(info)
    if built.commit == FIRST:  # It wrote none of the three, and its wheels suit every model.
        assert (modules, kernels) == (None, families.Kernels())
        return
    assert (modules.without, kernels.only_for[0].architectures) == (("soundfile",), (MINICPM,))
    for file, read in (
        (info / metadata.LIST_IN_WHEEL, modules),
        (info / families.FILE_IN_WHEEL, kernels),
        (venv / "rocmbuild-build.json", stored.read(venv / "rocmbuild-build.json", BuildRecord)),
    ):
        old, today = json.loads(file.read_text()), json.loads(msgspec.json.encode(read))
        assert results(old.pop("checks", ())) == results(today.pop("checks", ()))
        assert {key: today[key] for key in old} == old


@pytest.mark.long
def test_a_build_whose_wrong_numbers_were_only_a_warning_is_failed_and_replaced(veteran):
    module, house = veteran.home / "my-vllm/vllm/__init__.py", veteran.home / "faulty"
    sound, flags = module.read_text(), ("--vllm", module.parents[1], "--out", house)
    files.write(module, sound.replace("// 16", "// 15"))
    with veteran.before_the_upgrade():
        assert veteran.build(*flags).checks["model"]["status"] == "warn"

    old, *_ = veteran.builds().values()
    (listed,) = veteran.run("wheelhouse", house, "--json").json["builds"]
    assert (old["current"], old["verdict"], listed["verdict"]) == (True, "failed", "failed")
    assert "failed these checks" in veteran.run("install", house, "--venv", "new", expect=7).err
    assert veteran.run("verify", "--check", "wheel", "--json").json["verdict"] == "failed"
    veteran.run("wheelhouse", house, "--unmark")
    assert not (house / "pylock.toml").exists()

    files.write(module, sound)
    assert veteran.build(*flags).json["replaced"] == old["id"] and (house / "pylock.toml").exists()
    veteran.run("use", "previous", expect=7)


@pytest.mark.long
def test_each_setting_of_the_release_has_the_same_value(newcomer):
    table = tomllib.loads(worlds.settings_text(newcomer.world)) | SETTINGS
    table |= SECOND_SETTINGS if newcomer.commit == SECOND else {}
    Path("rocmbuild.toml").write_text(tomli_w.dumps(table))
    newcomer.env = {"HOME": str(newcomer.home)}
    python, flag, start, folder = newcomer.release
    newcomer.program = python, flag, start.replace("rocmbuild.cli.main()", SHOW_SETTINGS), folder
    old = newcomer.run().json
    newcomer.program = python, flag, SHOW_SETTINGS
    today = newcomer.run().json
    assert old.keys() - table.keys() == {"given", "signature"}
    assert {key: today[key] for key in table} == {key: old[key] for key in table}


@pytest.mark.long
def test_a_saved_host_gives_the_findings_that_it_gave(newcomer):
    host = write_host(Path("host"), {"usr/bin/git": None})
    with newcomer.before_the_upgrade():
        old = newcomer.run("doctor", "--json", "--root", host, "--save", "saved", expect=None)
    files.remove(host)
    today = newcomer.run("doctor", "--json", "--root", "saved", expect=old.code)
    statuses = {name: check["status"] for name, check in old.checks.items()}
    assert {name: today.checks[name]["status"] for name in statuses} == statuses
    assert len({*statuses.values()}) > 1 and "gfx1151" in today.checks["gpu"]["detail"]


@pytest.mark.long
def test_a_saved_bench_run_is_compared_with_a_new_one(newcomer):
    program(Path("v/bin/vllm"), VLLM)
    with answering(lambda *_: MODELS) as url:
        bench = ("bench", "--url", url, "--venv=v", "--concurrency=8")
        with newcomer.before_the_upgrade():
            newcomer.run(*bench, "--save=old.json")
        newcomer.run(*bench, "--save=new.json", "--", "--speed=1.5")
    compared = newcomer.run("bench", "--json", "--compare", "old.json", "new.json")
    assert compared.json["changes"] == [
        {"concurrency": 8, "requests_per_second": 50, "ttft_ms": 0, "tokens_per_second": 50}
    ]


@pytest.mark.long
def test_a_tuning_result_is_used_and_its_short_answers_are_not(server, tmp_path, monkeypatch):
    user = Upgrader(tmp_path / "home", server, SECOND, released_program(SECOND, tmp_path))
    monkeypatch.chdir(user.home)
    model = checkpoint("m", {"architectures": ["Model"]})
    tune = ("tune", model, "--json", "--only=eager", "--output-len=4")
    venv = standin_server.install({"eager": 8})
    # The release asks its server other questions, which only its own stand-in answers.
    show = ["git", "-C", CHECKOUT, "show", f"{SECOND}:tests/serving/standin_server.py"]
    source = re.search(r'(?s)_SOURCE = (""".*?""")', subprocess.check_output(show, text=True))
    program(Path("v/bin/vllm"), ast.literal_eval(source[1]))
    with user.before_the_upgrade():
        user.run(*tune, venv)
    assert user.run("serve", model, "--venv=v", "--dry-run", "--json").json["tuned"] == ["eager"]
    again = user.run(*tune, standin_server.install({"eager": "is wrong"}))
    assert (again.json["winners"], len(standin_server.starts())) == ([], 3)


def reread(*checks, vllm=PATCHED, **settings):
    """Return the checks of a build record, once it has been stored and read."""
    record = BuildRecord(id="", date="", vllm=vllm, torch="", settings=settings, checks=checks)
    return stored.decode(files.to_json(record), BuildRecord, Path()).checks


@pytest.mark.parametrize(
    ("name", "detail", "test", "fault"),
    [
        ("model", "a 1084x820 image gets 495 placeholders for 441 embeddings", MINICPM, "minicpmv"),
        ("gpu", "long_row_gemm on gfx1151: 6144 inputs: 8 of 8 numbers", "long_row_gemm", "llmm1"),
        ("answer", f"a twin of {MINICPM} on gfx1151, given video: vLLM's prompt", MINICPM, "video"),
    ],
)
def test_a_warning_of_wrong_numbers_is_a_failure_in_a_patched_build(name, detail, test, fault):
    old = Check(name, "warn", detail), Check("extensions", "warn", "two HIP run times")
    strict = reread(*old)
    assert (strict[0].status, strict[0].failed, strict[1]) == ("fail", (test,), old[1])
    for unpatched in ({"vllm": STOCK}, {"vllm": "0.22.0+rocm722"}, {"editable": True}):
        (known,) = known_faults(lenient := reread(*old, **unpatched))
        assert known.startswith(fault) and known in faults.load()
        assert reread(*lenient, **unpatched) == lenient


def test_weaker_checks_count_as_partial_and_their_models_are_known():
    registry = Check("registry", "ok", "ModelRegistry lists A, B")
    today = reread(registry, Check("gpu", "ok", ""), Check("answer", "ok", ""))
    assert (verdict_of(today), models_of(today)) == ("partly-checked", ("A", "B"))
    assert reread(*today) == today
    sharp = Check("gpu", "ok", "", hosts=("x",)), Check("answer", "ok", "", models=("A",))
    assert reread(*sharp) == sharp
