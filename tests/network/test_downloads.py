import base64
import hashlib
import io
import itertools
import random
import tarfile
import zipfile

import pytest

from rocmbuild import files
from rocmbuild.errors import CheckError, FetchError, UsageError
from rocmbuild.packages import download, index
from rocmbuild.packages.download import Downloads
from rocmbuild.packages.index import Index
from rocmbuild.process import Task
from rocmbuild.settings import Settings
from rocmbuild.sources import patches
from rocmbuild.wheelhouse.choice import open_wheelhouse
from tests.network.kit import FAR, answer

LOGIN = "Basic " + base64.b64encode(b"me:hunter2").decode()
PORTAL = b'<!DOCTYPE html><form><input type="password"></form>'
SUMS = b"0" * 64 + b"  manifest.a.json\n"
WHEEL = "torch-2.0-py3-none-any.whl"


def sha(content):
    return hashlib.sha256(content).hexdigest()


def wheel():
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr(zipfile.ZipInfo("torch.py"), "")
    return content.getvalue()


def tar():
    with tarfile.open(fileobj=(content := io.BytesIO()), mode="w") as archive:
        (member := tarfile.TarInfo("house/SHA256SUMS")).size = len(SUMS)
        archive.addfile(member, io.BytesIO(SUMS))
    return content.getvalue()


def patch(letter):
    return b"--- a/x\n+++ b/x\n@@ -0,0 +1,50000 @@\n" + f"+{letter}\n".encode() * 50000


@pytest.fixture
def downloads(tmp_path):
    return lambda *indexes, **more: Downloads(Task(), tmp_path / "cache", indexes=indexes, **more)


@pytest.fixture
def get_patch(tmp_path, downloads):
    def get(url):
        patches.fetch_named([url], tmp_path / "kept", downloads(url), newest=True)
        return patches.read_named([url], tmp_path / "kept")[0].text.encode()

    return get


@pytest.fixture
def get_house(tmp_path):
    def get(url, offline=False):
        settings = Settings(cache_dir=tmp_path / "cache", offline=offline)
        return open_wheelhouse(url, Task(), settings).sums_file.read_bytes()

    return get


@pytest.mark.parametrize("source", ["url", "netrc", "variable"])
def test_no_chain_of_links_and_redirects_takes_a_login_to_plain_http(
    serve, downloads, tmp_path, monkeypatch, source
):
    own = f"https://me:hunter2@{FAR}/simple/"
    if source == "netrc":
        (tmp_path / ".netrc").write_text(f"machine {FAR} login me password hunter2")
    if source == "variable":
        monkeypatch.setenv("UV_INDEX", f"mine={own}")
    places = [f"{scheme}://{FAR}{port}" for scheme in ("http", "https") for port in ("", ":443")]
    pick, hops = random.Random(0), []
    server = serve(
        lambda url, _: (
            answer(b"", pick.choice([301, 302, 307]), f"Location: {hops.pop()}/a")
            if hops
            else answer(content)
        )
    )
    for number in range(15):
        first, *hops = pick.choices(places, k=pick.randint(1, 4))
        content = b"%d" % number
        downloads(*[own] * (source == "url")).fetch(f"{first}/{number}", sha(content))
    assert server.logins("https:") == {LOGIN}
    assert server.logins("http:") == set()


@pytest.mark.parametrize("form", ["http://me:hunter2@{}/a", "HTTP://{}/a?sv=1&sig=hunter2"])
def test_an_address_whose_login_would_go_in_clear_is_refused_unsent(
    serve, downloads, get_house, tmp_path, form
):
    server, url = serve(lambda *_: answer(SUMS)), form.format(FAR)
    for use in (
        lambda: get_house(f"{url}#sha256={sha(SUMS)}"),
        lambda: Index(url, downloads(url), tmp_path / "cache").projects(),
    ):
        with pytest.raises(UsageError, match="unencrypted") as caught:
            use()
        assert "hunter2" not in caught.value.message
    assert server.seen == []


def test_a_login_for_loopback_is_sent_and_no_proxy_sees_it(serve, downloads):
    server, proxy = serve(lambda *_: answer(b"x")), serve(lambda *_: answer(b"", 502))
    downloads(server.url.replace("//", "//me:hunter2@")).fetch(f"{server.url}/a")
    assert server.logins("/") == {LOGIN} and proxy.seen == []


@pytest.mark.parametrize("kind", ["folder", "tar", "patch"])
def test_code_from_plain_http_needs_its_hash(serve, get_house, get_patch, kind):
    name, content, get, result = {
        "folder": ("house/", SUMS, get_house, SUMS),
        "tar": ("house.tar", tar(), get_house, SUMS),
        "patch": ("a.patch", patch("a"), get_patch, patch("a")),
    }[kind]
    url = f"http://{FAR}/{name}"
    server = serve(
        lambda target, _: (
            answer(b"", 302, f"Location: {url}") if target.startswith("https:") else answer(content)
        )
    )
    with pytest.raises(UsageError, match="has no hash"):
        get(url)
    with pytest.raises(FetchError, match="redirects to http://"):
        get(url.replace("http:", "https:"))
    assert not [target for target, _ in server.seen if target.startswith("http:")]
    with pytest.raises(UsageError, match="64 hexadecimal"):
        get(f"{url}#sha256=")
    with pytest.raises((CheckError, FetchError), match="has the hash"):
        get(f"{url}#sha256={sha(b'other')}")
    assert get(f"{url}#sha256={sha(content).upper()}") == result


def test_a_link_to_plain_http_needs_a_hash_unless_that_server_is_the_users_index(serve, downloads):
    serve(lambda *_: answer(wheel()))
    with pytest.raises(FetchError, match="no hash"):
        downloads(f"https://{FAR}/simple/").fetch(f"http://{FAR}/{WHEEL}")
    assert downloads(f"http://{FAR}/simple/").fetch(f"http://{FAR}/{WHEEL}").read_bytes() == wheel()


@pytest.mark.parametrize("validator", ['ETag: "{}"', 'ETag: W/"{}"', "Last-Modified: {}", "X: {}"])
@pytest.mark.parametrize("knows_if_range", [True, False])
def test_a_file_that_changes_during_its_download_is_never_mixed(
    serve, get_patch, validator, knows_if_range
):
    def reply(_, headers):
        letter, end = ("a", 70000) if len(server.seen) <= 2 else ("b", None)
        body, line = patch(letter), validator.format(letter)
        start = int(headers.get("range", "bytes=0-")[6:-1])
        is_stale = headers.get("if-range") not in (None, line.partition(": ")[2])
        if not start or (is_stale and knows_if_range):
            return answer(body, 200, line)[:end]
        span = f"Content-Range: bytes {start}-{len(body) - 1}/{len(body)}"
        return answer(body[start:], 206, line, span)[:end]

    server = serve(reply)
    assert get_patch(f"{server.url}/a.patch") == patch("b")


def test_a_later_run_resumes_a_download_only_of_the_same_version(serve, downloads):
    body = patch("a")
    replies = [answer(body, 200, 'ETag: "1"')[:70000], answer(b"", 400)]
    server = serve(lambda *_: replies.pop(0) if replies else answer(patch("b"), 200, 'ETag: "2"'))
    with pytest.raises(FetchError):
        downloads().fetch(f"{server.url}/a")
    assert downloads().fetch(f"{server.url}/a").read_bytes() == patch("b")
    assert server.seen[-1][1]["if-range"] == '"1"'


def test_a_server_that_sends_a_range_at_a_time_gives_the_whole_file(serve, downloads):
    def reply(_, headers):
        start = int(headers.get("range", "bytes=0-")[6:-1])
        span = f"Content-Range: bytes {start}-{start + 9999}/{len(patch('a'))}"
        return answer(patch("a")[start : start + 10000], 206, 'ETag: "1"', span)

    assert downloads().fetch(f"{serve(reply).url}/a").read_bytes() == patch("a")


def test_a_server_with_no_ranges_that_cuts_each_download_is_given_up(serve, downloads):
    def reply(*_):
        return answer(patch("a"))[: 1000 * len(server.seen)]

    server = serve(reply)
    with pytest.raises(FetchError, match="connection failed"):
        downloads().fetch(f"{server.url}/a", sha(patch("a")))
    assert len(server.seen) == 5


@pytest.mark.parametrize("start", [b"HTTP/1.1 200 OK\r\nX:", answer(length=False)])
def test_a_server_that_drips_is_given_up(serve, downloads, tmp_path, monkeypatch, start):
    for module, name in ((download, "_SECONDS"), (index, "_SECONDS"), (index, "_PAGE_SECONDS")):
        monkeypatch.setattr(module, name, 0.1)
    server = serve(lambda *_: server.drip(start))
    with pytest.raises(FetchError, match="in time"):
        downloads().fetch(f"{server.url}/a")
    with pytest.raises(FetchError, match="in time"):
        Index(f"{server.url}/", downloads(), tmp_path / "cache").projects()


@pytest.mark.parametrize(("asked", "pauses"), [("7", [7]), ("soon", [])])
def test_retry_after_is_obeyed(serve, downloads, monkeypatch, asked, pauses):
    slept, replies = [], [answer(b"x"), answer(b"", 429, f"Retry-After: {asked}")]
    monkeypatch.setattr("time.sleep", slept.append)
    downloads().fetch(f"{serve(lambda *_: replies.pop()).url}/a")
    assert slept == pauses


def test_a_long_retry_after_is_reported_at_once(serve, downloads):
    server = serve(lambda *_: answer(b"", 503, "Retry-After: 3600"))
    with pytest.raises(FetchError, match="503") as caught:
        downloads().fetch(f"{server.url}/a")
    assert "3600 s" in caught.value.fix and len(server.seen) == 1


@pytest.mark.parametrize("lines", [[f"Content-Length: {300 << 20}"], []])
def test_a_huge_patch_or_checksum_list_is_cut_short(serve, get_patch, get_house, tmp_path, lines):
    def reply(*_):
        yield answer(b"", 200, *lines, length=False)
        yield from itertools.repeat(bytes(1 << 20), 300)

    url = f"{serve(reply).url}/a"
    for get in (get_patch, get_house):
        with pytest.raises(FetchError, match="over 16 MiB"):
            get(url)
    assert max(path.stat().st_size for path in tmp_path.rglob("*")) < 1 << 20


@pytest.mark.parametrize("status", [302, 503])
def test_the_endless_page_of_a_redirect_or_an_error_is_not_read(serve, downloads, status):
    def reply(*_):
        first = answer(b"", status, "Location: /b", length=False)
        return server.drip(first) if len(server.seen) == 1 else answer(b"x")

    server = serve(reply)
    assert downloads().fetch(f"{server.url}/a").read_bytes() == b"x"


def test_a_length_may_come_twice_only_if_it_is_the_same(serve, downloads):
    server = serve(lambda url, _: answer(b"abc", 200, f"Content-Length: {url[1:]}"))
    assert downloads().fetch(f"{server.url}/3").read_bytes() == b"abc"
    with pytest.raises(FetchError, match="not valid HTTP"):
        downloads().fetch(f"{server.url}/2")


@pytest.mark.parametrize("place", ["http://[", "http://a:b/", "ftp://a/", "/a"])
def test_a_bad_redirect_is_a_failed_download(serve, downloads, place):
    server = serve(lambda *_: answer(b"", 302, f"Location: {place}"))
    with pytest.raises(FetchError, match="Can't get"):
        downloads().fetch(f"{server.url}/a", sha(b""))


@pytest.mark.parametrize("page", [PORTAL, b'{"error": "log in"}', b""])
def test_a_login_page_is_not_kept_as_a_wheel(serve, downloads, page):
    replies = [answer(wheel()), answer(page)]
    url = f"{serve(lambda *_: replies.pop()).url}/{WHEEL}"
    with pytest.raises(FetchError, match="login page"):
        downloads().fetch(url)
    assert downloads().fetch(url).read_bytes() == wheel()


def test_a_login_page_that_an_earlier_release_kept_is_replaced(serve, downloads, tmp_path):
    url, folder = f"{serve(lambda *_: answer(wheel())).url}/{WHEEL}", tmp_path / "cache/downloads"
    files.write(folder / sha(PORTAL) / WHEEL, PORTAL)
    files.write(folder / f"by-address/{files.digest(url)}.sha256", sha(PORTAL))
    assert downloads().fetch(url).read_bytes() == wheel()


@pytest.mark.parametrize(("name", "content"), [("house", SUMS), ("house.tar", tar())], ids=range(2))
def test_a_login_page_does_not_spoil_a_wheelhouse_for_offline(serve, get_house, name, content):
    server = serve(lambda *_: answer(content))
    get_house(url := f"{server.url}/{name}")
    server.reply = lambda *_: answer(PORTAL)
    with pytest.raises(FetchError, match="login page"):
        get_house(url)
    assert get_house(url, offline=True) == SUMS


def test_a_login_page_or_a_refusal_does_not_spoil_an_index_for_offline(serve, downloads, tmp_path):
    replies = [answer(b"", 403), answer(PORTAL), answer(f'<a href="{WHEEL}">'.encode())]
    url = f"{serve(lambda *_: replies.pop()).url}/"

    def releases(**options):
        return Index(url, downloads(**options), tmp_path / "cache").releases("torch", "3.12")

    assert (found := releases())
    with pytest.raises(FetchError, match="login page"):
        releases()
    assert releases() == {} and releases(offline=True) == found
