"""No child outlives the run that started it."""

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
