"""Pins, and their form in a pylock.toml."""

import random
from pathlib import Path

import pytest

from rocmbuild.errors import FetchError, UsageError
from rocmbuild.packages import pins
from rocmbuild.packages.pins import Pin

HASH = "ab" * 32


def test_any_pins_come_back_from_their_lock_unchanged(tmp_path):
    chance, lock = random.Random(0), tmp_path / "pylock.toml"

    def some_pin(name):
        version = chance.choice(["1", "2.11.0+rocm7.2", "0.1rc1", "3.dev20260206"])
        file = f"{name}-{version}{chance.choice(['-py3-none-any.whl', '.tar.gz'])}"
        url, path = f"https://host/{file.replace('+', '%2B')}", tmp_path / "a b" / file
        where = chance.choice([{"url": url}, {"path": path}])
        return Pin(name, version, HASH, **where)

    for _ in range(20):
        listed = [some_pin(name) for name in chance.sample("abcdef", chance.randint(0, 6))]
        lock.write_text(pins.to_pylock(listed, "3.12"))
        assert pins.from_pylock(lock, "3.12") == sorted(listed, key=lambda pin: pin.name)


def test_a_pin_keeps_no_secret_and_its_identity_is_the_same_from_any_place():
    remote = Pin("a", "1", HASH, "https://me:SECRET@host/a-1-py3-none-any.whl?token=SECRET")
    assert "SECRET" not in pins.to_pylock([remote], "3.12")
    assert (remote.filename, remote.is_wheel) == ("a-1-py3-none-any.whl", True)
    assert remote.identity == Pin("a", "1", HASH, path=Path("/a.whl")).identity
    assert remote.identity != Pin("a", "1", "cd" * 32, remote.url).identity


def test_a_lock_gives_the_wheel_for_the_builds_python_and_else_the_sdist(tmp_path):
    def entry(name):
        return f'{{ url = "https://host/{name}", hashes = {{ sha256 = "{HASH}" }} }}'

    def chosen(python):
        return pins.from_pylock(lock, python)[0].filename

    wheels = [f"a-1-cp{n}-cp{n}-manylinux2014_x86_64.whl" for n in (312, 313)]
    listed = ", ".join(map(entry, [*wheels, "a-1-cp314-cp314-win_amd64.whl"]))
    text = 'lock-version = "1.0"\ncreated-by = "uv"\n[[packages]]\nname = "a"\nversion = "1"\n'
    (lock := tmp_path / "pylock.toml").write_text(text := f"{text}wheels = [{listed}]\n")
    assert [chosen("3.12"), chosen("3.13")] == wheels
    with pytest.raises(FetchError, match="a has no file"):
        chosen("3.14")
    lock.write_text(f"{text}sdist = {entry('a-1.tar.gz')}\n")
    assert [chosen("3.12"), chosen("3.14")] == [wheels[0], "a-1.tar.gz"]


@pytest.mark.parametrize("text", ["[", "packages = 1", ""])
def test_another_file_is_no_lock(text, tmp_path):
    (file := tmp_path / "pylock.toml").write_text(text)
    with pytest.raises(UsageError, match="is not a pylock"):
        pins.from_pylock(file, "3.12")
