"""A disk that really fills up, in each stage of a whole small build."""

import signal
import subprocess

import pytest

from rocmbuild.owned import STAGES


@pytest.fixture
def small_disk(user):
    """Put the user's work, cache and wheelhouse on a file system whose size can be changed."""
    disk = user.home / "disk"
    disk.mkdir()
    script = f"mount -t tmpfs -o size=16g none {disk} && echo && read line"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["unshare", "-rm", "sh", "-c", script], **pipes) as holder:
        if not holder.stdout.readline():
            pytest.skip("no file system can be mounted here, as in the rehearsal's root")
        enter = ["/usr/bin/nsenter", "--preserve-credentials", "-U", "-m", "-t", str(holder.pid)]
        user.prefix = [*enter, f"--wd={user.home}"]
        user.own_settings.unlink()  # So that the sizes of a real build hold.
        user.env |= {
            f"ROCMBUILD_{n}": f"{disk}/{n.lower()}" for n in ("WORK_DIR", "CACHE_DIR", "OUT")
        }
        yield lambda line: subprocess.run([*enter, "sh", "-c", f"cd {disk}; {line}"], check=True)


def test_a_full_disk_in_each_stage_is_named_and_loses_nothing(user, small_disk):
    def resize(size):
        small_disk(f"rm -f filler; mount -o remount,size={size} $PWD")

    def fill():
        resize("200m")
        small_disk("! cat /dev/zero >filler")

    user.build()
    resize("1g")
    flags = ["--patch", user.patch("mine.patch", "csrc/base.h", "40", "50")]
    assert "this build needs" in user.build(*flags, expect=3).err

    def build_until_full(stage):
        resize("16g")
        small_disk("cd work_dir && rm -rf records out trees logs envs/build-*")
        child = user.start("all", *flags)
        assert any(line.startswith(f"[{stage}] running") for line in child.stderr)
        child.send_signal(signal.SIGSTOP)
        fill()
        child.send_signal(signal.SIGCONT)
        return child.stderr.read(), child.wait()

    for stage in (name for name in STAGES if name != "flash-attn"):
        # If the stop comes late, the stage's scratch folder is deleted and makes room for the rest.
        said, code = next(run for run in map(build_until_full, [stage] * 5) if run[1])
        assert (code, "space" in said) == (3, True), said
        user.run("verify")
        small_disk("cd out && sha256sum --quiet --check SHA256SUMS")
        resize("16g")
        user.build(*flags)
