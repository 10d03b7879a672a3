"""The kernel cache's files, under other processes, other users and a failing disk."""

import errno
import os
import signal
import subprocess
import sys
import time

import pytest

from onnx_gpu.device import cache_store
from onnx_gpu.device.cache_store import CacheStore, Cubin

CONTENT = b"\x7fELF" * 250
ANOTHER_USER = os.geteuid() + 1


@pytest.fixture
def store(tmp_path) -> CacheStore:
    return CacheStore(tmp_path)


def names(store):
    return sorted(path.name for path in store.folder.iterdir())


def age(store, pattern, seconds):
    for path in store.folder.glob(pattern):
        os.utime(path, (time.time() - seconds,) * 2)


def start(tmp_path, script):
    """It loads that one file, since importing the package takes longer than all the rest."""
    prelude = (
        "import importlib.util, os, sys, pathlib\n"
        "spec = importlib.util.spec_from_file_location('cache_store', sys.argv[1])\n"
        "spec.loader.exec_module(module := importlib.util.module_from_spec(spec))\n"
        "store = module.CacheStore(pathlib.Path(sys.argv[2]))\n"
    )
    return subprocess.Popen([sys.executable, "-c", prelude + script, cache_store.__file__, str(tmp_path)])


def test_an_entry_is_private_whatever_the_umask(store):
    umask = os.umask(0)
    try:
        store.add("a", {}, "source", CONTENT)
    finally:
        os.umask(umask)
    assert {path.stat().st_mode & 0o077 for path in (store.folder, *store.folder.iterdir())} == {0}
    assert store.find("a").content == CONTENT


def test_processes_that_write_read_and_evict_at_once_never_see_a_wrong_cubin(store, tmp_path):
    script = """
module.MAX_BYTES, hits = 12_000, 0
for turn in range(400):
    key = str(turn * os.getpid() % 23 // (1 + turn % 3))
    content = key.encode().ljust(1000)
    found = store.find(key)
    assert (found or store.add(key, {}, "source", content)).content == content
    hits += found is not None
assert hits
"""
    assert [process.wait(120) for process in [start(tmp_path, script) for _ in range(4)]] == [0] * 4
    assert sum(path.stat().st_size for path in store.folder.iterdir()) < 12_000 + 4 * 1100


@pytest.mark.parametrize("renames", range(3))
def test_a_writer_that_is_killed_leaves_a_miss_and_a_file_that_is_swept_later(store, tmp_path, renames):
    script = f"""
replace, left = os.replace, iter(range({renames}, -1, -1))
os.replace = lambda *args, **options: replace(*args, **options) if next(left) else os.kill(os.getpid(), 9)
store.add("a", {{}}, "source", b"first")
"""
    assert start(tmp_path, script).wait(60) == -signal.SIGKILL
    assert store.find("a") is None
    store.add("a", {}, "source", CONTENT)
    assert store.find("a").content == CONTENT
    assert len(list(store.folder.glob("*.partial"))) == 1  # for all that anyone knows, its writer is still at work
    age(store, "*.partial", 3600)
    cache_store._written_since_sweep.clear()  # as in a new process
    store.add("b", {}, "source", CONTENT)
    assert not list(store.folder.glob("*.partial"))


def test_eviction_spares_what_was_used_lately(store, monkeypatch):
    for number, key in enumerate("abcdef"):
        store.add(key, {}, "", CONTENT)
        age(store, f"{key}.*", 100 - number)
    store.find("a")
    monkeypatch.setattr(cache_store, "MAX_BYTES", 5000)
    store.add("g", {}, "", CONTENT)
    assert [key for key in "abcdefg" if store.find(key)] == list("aefg")
    assert len(names(store)) == 4 * 3


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_disk_that_cannot_be_written_is_still_read(store, monkeypatch, code):
    def fail(*arguments, **options):
        raise OSError(code, os.strerror(code))

    store.add("a", {}, "source", CONTENT)
    monkeypatch.setattr(os, "replace", fail)
    monkeypatch.setattr(os, "utime", fail)
    assert store.add("b", {}, "source", CONTENT) == Cubin(CONTENT, path=None)
    assert store.find("a").content == CONTENT
    assert names(store) == ["a.cu", "a.cubin", "a.json"]


@pytest.mark.parametrize("damage", ["pipe", "link", "renamed", "deep json", "writable"])
def test_an_entry_that_is_not_what_was_written_is_a_miss_and_is_replaced(store, damage):
    store.add("a", {}, "source", CONTENT)
    store.add("b", {}, "source", CONTENT)
    cubin, record = store.folder / "a.cubin", store.folder / "a.json"
    if damage in ("pipe", "link"):
        cubin.unlink()
        os.mkfifo(cubin) if damage == "pipe" else cubin.symlink_to("b.cubin")
    elif damage == "renamed":
        (store.folder / "b.json").replace(record)
    elif damage == "deep json":
        record.write_text("[" * 100_000)
    else:
        cubin.chmod(0o606)
    assert store.find("a") is None
    store.add("a", {}, "source", CONTENT)
    assert store.find("a").content == CONTENT


@pytest.mark.parametrize("flaw", ["writable", "another's"])
def test_a_folder_that_another_user_controls_is_neither_read_nor_written(store, monkeypatch, caplog, flaw):
    store.add("a", {}, "source", CONTENT)
    if flaw == "writable":
        store.folder.chmod(0o770)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: ANOTHER_USER)
    assert (store.find("a"), store.add("b", {}, "source", CONTENT)) == (None, Cubin(CONTENT, path=None))
    assert names(store) == ["a.cu", "a.cubin", "a.json"]
    assert ["another user owns it or can write to it" in message for message in caplog.messages] == [True]


def test_a_volume_that_is_open_to_all_serves_each_user_apart(tmp_path, monkeypatch):
    tmp_path.chmod(0o1777)
    store = CacheStore(tmp_path)
    store.add("a", {}, "source", CONTENT)
    assert store.find("a").content == CONTENT
    tmp_path.chmod(0o777)  # others may now swap the folder, so only the bytes that were checked may be loaded
    assert store.find("a") == Cubin(CONTENT, path=None)
    monkeypatch.setattr(os, "geteuid", lambda: ANOTHER_USER)
    assert CacheStore(tmp_path).folder != store.folder
