"""What is read from the pages of a vendor's index."""

import pytest

from rocmbuild import files
from rocmbuild.packages.download import Downloads, NotCached, WrongContent
from rocmbuild.packages.index import Index
from rocmbuild.process import Task
from tests.server import Server

HASH = "ab" * 32
PAGE = f"""
<a href="torch-2.10.0-py3-none-any.whl#md5=00">ten</a>
<A HREF='../../whl/torch-2.9.0%2Brocm7.2-py3-none-any.whl#sha256={HASH}'>nine</A>
<a href="torch-2.11.0-py3-none-any.whl" data-yanked>yanked</a>
<a href="torch-2.12.0-cp39-cp39-manylinux2014_x86_64.whl">another Python</a>
<a href="torch-2.10.0.tar.gz">source</a> <a href="torch-2.13.0.tar.gz">only source</a>
<a href="README.txt">other</a> <a href="http://[">broken</a> <a name="top"></a>
"""


@pytest.fixture
def site(tmp_path):
    files.write(tmp_path / "site/simple/torch/index.html", PAGE)
    with Server(tmp_path / "site") as server:
        yield server


def releases(site, project="torch", offline=False):
    cache = site.folder.with_name("cache")
    index = Index(f"{site.url}/simple/", Downloads(Task(), cache, offline=offline), cache)
    return list(index.releases(project, "3.12").values())


def test_each_version_has_its_best_file_and_the_oldest_comes_first(site):
    found = releases(site)
    assert [(pin.version, pin.sha256, pin.url.removeprefix(site.url)) for pin in found] == [
        ("2.9.0+rocm7.2", HASH, "/whl/torch-2.9.0%2Brocm7.2-py3-none-any.whl"),
        ("2.10.0", "", "/simple/torch/torch-2.10.0-py3-none-any.whl"),
        ("2.13.0", "", "/simple/torch/torch-2.13.0.tar.gz"),
    ]
    assert all(pin.vendor for pin in found)


def test_a_project_that_the_index_refuses_has_no_releases(site):
    assert releases(site, "triton") == []


def test_the_page_for_offline_use_outlasts_a_refusal_and_a_login_page(site):
    with pytest.raises(NotCached):
        releases(site, offline=True)
    online = releases(site)
    site.faults["torch"] = [403]
    assert releases(site) == []
    files.write(site.folder / "simple/torch/index.html", '<input type="Password">')
    with pytest.raises(WrongContent):
        releases(site)
    assert releases(site, offline=True) == online
