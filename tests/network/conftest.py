import contextlib
import subprocess

import pytest

from rocmbuild import process
from rocmbuild.network import session
from rocmbuild.packages import download
from tests.network.kit import FAR, Script


@pytest.fixture(scope="session")
def certificate(tmp_path_factory):
    file = tmp_path_factory.mktemp("tls") / "both.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=far"
    extra = ["-addext", f"subjectAltName=DNS:{FAR}", "-keyout", file, "-out", file]
    subprocess.run([*command.split(), *extra], check=True, capture_output=True)
    return file


@pytest.fixture(autouse=True)
def serve(monkeypatch, tmp_path, certificate):
    """Return a function that starts a `Script`, which is also the proxy for every other host."""
    for name in list(
        process.inherited("*_proxy", "*_PROXY", "UV_*", "NETRC", "HF_*", "XDG_*", "GIT_*", "VLLM_*")
    ):
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("UV_NO_CONFIG", "1")
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    monkeypatch.setattr(session, "BACKOFF_SECONDS", 0)
    monkeypatch.setattr(download, "_PAUSE_SECONDS", 0)
    with contextlib.ExitStack() as stack:

        def start(reply):
            server = Script(reply, certificate)
            for ending in (server.server_close, server.shutdown, server.over.set):
                stack.callback(ending)
            for name in ("http_proxy", "https_proxy"):
                monkeypatch.setenv(name, server.url)
            return server

        yield start
