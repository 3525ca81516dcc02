"""No child outlives the run that started it, and none of a child's output is lost."""

import os
import selectors
import signal
import subprocess

import pytest

from rocmbuild.process import Task


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_child_is_ended_when_a_signal_arrives_while_it_starts(monkeypatch, number):
    start, children = subprocess.Popen, []

    def start_and_interrupt(*arguments, **named):
        children.append(start(*arguments, **named))
        signal.raise_signal(number)
        return children[0]

    monkeypatch.setattr(subprocess, "Popen", start_and_interrupt)
    before = signal.signal(number, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            Task().run(["sleep", "60"])
        assert children[0].poll() is not None
        assert signal.getsignal(number) is signal.default_int_handler
    finally:
        signal.signal(number, before)
        for child in children:
            child.kill()


def test_output_is_kept_if_the_child_writes_and_ends_just_after_a_wait_for_it(monkeypatch):
    start, children = subprocess.Popen, []

    def start_and_note(*arguments, **named):
        children.append(start(*arguments, **named))
        return children[0]

    class Unlucky(selectors.DefaultSelector):
        def select(self, timeout=None):
            if not children:
                return super().select(timeout)
            os.waitid(os.P_PID, children.pop().pid, os.WEXITED | os.WNOWAIT)
            return []

    monkeypatch.setattr(subprocess, "Popen", start_and_note)
    monkeypatch.setattr(selectors, "DefaultSelector", Unlucky)
    # The child lives long enough to be seen running.
    result = Task().run(["sh", "-c", "sleep 0.1; echo answer"], capture=True)
    assert (result.code, result.stdout) == (0, "answer")


def test_a_child_keeps_the_users_umask():
    before = os.umask(0o077)
    try:
        assert Task().run(["sh", "-c", "umask"], capture=True).stdout == "0077"
    finally:
        os.umask(before)
