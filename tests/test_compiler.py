"""The cache of compiled libraries. `check_compiling` compiles one."""

import os
import tempfile
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from pathlib import Path

import pytest

from denoised.model.runtime import library_cache

MIB = 2**20


@pytest.fixture
def cache(monkeypatch):
    with tempfile.TemporaryDirectory() as home:  # Unlike tmp_path, another user can be let in here.
        monkeypatch.setenv("DENOISED_CACHE_DIR", home)
        (folder := Path(home, "compiled")).mkdir()
        yield folder


def add(cache, name, size, last_used):
    """A sparse file, which takes no room on disk."""
    with (cache / name).open("wb") as file:
        file.truncate(size)
    os.utime(cache / name, (last_used, last_used))


def use(*names):
    with library_cache.using(names) as folder:
        return [(folder / name).stat().st_size for name in names]


def held(cache):
    return {path.name for path in cache.iterdir()}


@contextmanager
def read_only(cache):
    user = os.geteuid()
    cache.parent.chmod(0o755)
    cache.chmod(0o555)
    os.seteuid(user or 65534)  # Permissions do not bind root.
    try:
        yield
    finally:
        os.seteuid(user)
        cache.chmod(0o755)


def test_the_least_recently_used_go_first(cache):
    for last_used, name in enumerate(["b.so", "c.so", "a.so", "d.so"]):
        add(cache, name, 512 * MIB, last_used)
    use("b.so")
    assert held(cache) == {"a.so", "b.so", "c.so", "d.so"}
    add(cache, "e.so", 150 * MIB, last_used=0)
    use("e.so")
    assert held(cache) == {"a.so", "b.so", "d.so", "e.so"}


def test_those_asked_for_stay_even_beyond_the_limit(cache):
    for name in ("a.so", "b.so", "c.so"):
        add(cache, name, 1500 * MIB, last_used=1)
    use("a.so", "b.so")
    assert held(cache) == {"a.so", "b.so"}


def test_the_draft_of_a_killed_worker_is_deleted(cache):
    add(cache, "a.so", MIB, last_used=1)
    add(cache, ".b.so.7.draft", MIB, last_used=1)
    use("a.so")
    assert held(cache) == {"a.so"}


def test_nothing_is_pruned_while_another_worker_adds_or_loads(cache):
    add(cache, "mine.so", 1500 * MIB, last_used=1)
    with ThreadPoolExecutor() as pool:
        with library_cache.using(["mine.so"]):
            add(cache, ".next.so.7.draft", MIB, last_used=1)
            other = pool.submit(use)
            assert not wait([other], timeout=0.5).done
            assert held(cache) == {"mine.so", ".next.so.7.draft"}
        other.result(timeout=30)


def test_a_read_only_cache_is_used_as_it_is(cache):
    names = {"a.so", "b.so", ".c.so.7.draft"}
    for name in names:
        add(cache, name, 1500 * MIB, last_used=1)
    with read_only(cache):
        assert use("a.so") == [1500 * MIB]
    assert held(cache) == names
