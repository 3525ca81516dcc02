"""ccache, where the host has it: across work folders, and across machines through Redis."""

import shutil
import socket
import subprocess
import time

import pytest

from tests.user import User


@pytest.fixture
def redis(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    # The same program, which Debian ships under this name without starting a service.
    program = shutil.which("redis-server") or shutil.which("redis-check-rdb")
    words = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    with subprocess.Popen(words, executable=program, cwd=tmp_path) as server:
        while server.poll() is None:
            with socket.socket() as client:
                if client.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(0.02)
        yield f"redis://127.0.0.1:{port}"
        server.terminate()


@pytest.mark.long
def test_a_second_machine_compiles_only_what_differs_from_the_first(tmp_path, server, redis):
    first, second = (User(tmp_path / name, server, ccache=True) for name in ("one", "other/two"))
    for user in (first, second):
        user.env["CCACHE_REMOTE_STORAGE"] = redis
    first.run("stage", "vllm")
    assert len(first.compiled()) == 5
    second.build("--patch", second.patch("mine.patch", "csrc/base.h", "40", "50"))
    assert second.compiled() == ["first.hip"]
    assert second.python("import vllm._C; print(vllm._C.answer)") == "52"
