import asyncio
import os
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from kettle.common.cache import Cache, NotAFileError, make_key
from kettle.common.errors import MachineError
from kettle.executor.local import LocalExecutor

KEY = make_key("key")


@pytest.fixture
def product(tmp_path):
    file = tmp_path / "part.o"
    file.write_bytes(bytes(100))
    return file


def test_racing_builds_publish_one_whole_read_only_entry(tmp_path, product):
    cache = Cache(tmp_path)
    with ThreadPoolExecutor(8) as pool:
        (entry,) = set(pool.map(lambda _: cache.publish(KEY, [product]), range(16)))
    assert list(entry.parent.iterdir()) == [entry] == [cache.find(KEY)]
    assert (entry / "part.o").read_bytes() == bytes(100)
    assert (entry / "part.o").stat().st_mode & 0o222 == 0
    cache.clear()
    assert list(tmp_path.iterdir()) == [product]


@pytest.mark.parametrize("make", [os.symlink, os.link, lambda _, path: os.mkfifo(path)])
def test_only_plain_files_leave_scratch(tmp_path, product, make):
    cache = Cache(tmp_path)
    make(product, tmp_path / "odd.o")
    with pytest.raises(NotAFileError):
        cache.publish("key", [tmp_path / "odd.o"])
    assert cache.find("key") is None


def test_the_cap_drops_what_was_used_longest_ago(tmp_path, product):
    cache = Cache(tmp_path, cap_bytes=300)
    entries = [cache.publish(key * 32, [product]) for key in "abcd"]
    killed = entries[0].with_name("draft-k1lled_x")
    killed.mkdir()
    shutil.copy(product, killed)
    for age, entry in enumerate([killed, *entries]):
        os.utime(entry, (age, age))
    cache.find("a" * 32)
    cache.trim()
    assert sorted(entry.name for entry in killed.parent.iterdir()) == ["a" * 32, "d" * 32]


def test_a_lock_has_a_deadline_and_dies_with_its_holder(tmp_path):
    script = f"""
import pathlib, sys
from kettle.common.cache import Cache
with Cache(pathlib.Path({str(tmp_path)!r})).lock("key", 60):
    print("torch" in sys.modules, flush=True)
    sys.stdin.read()
"""
    cache = Cache(tmp_path)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as holder:
        assert holder.stdout.readline() == b"False\n"
        with pytest.raises(MachineError, match="has held"), cache.lock("key", 0.1):
            pass
        holder.kill()
        with cache.lock("key", 60):
            pass


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("drop", [Cache.clear, Cache.trim])
def test_only_what_kettle_wrote_is_dropped(tmp_path, product, drop):
    root, cache = tmp_path / "build", Cache(tmp_path, cap_bytes=0)
    names = ["app.o", "trimmed", "locks/" + "a" * 32, "entries/notes", "entries/2024/part.o"]
    names += ["entries/draft-chapter1/text", f"entries/{'b' * 32}/part.o", "../kept/part.o"]
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("mine")
    (tmp_path / "kept/part.o").chmod(0o444)
    (root / "entries" / ("c" * 32)).symlink_to(tmp_path / "kept")
    mine = contents(tmp_path)
    ours = cache.publish(KEY, [product])
    earlier = ours.with_name("d" * 32)  # as the first release wrote it
    earlier.mkdir()
    shutil.copy(ours / "part.o", earlier)
    for entry in ours.parent.iterdir():
        os.utime(entry, (0, 0))
    drop(cache)
    assert not ours.exists() and not earlier.exists()
    assert {path: held for path, held in contents(tmp_path).items() if held} == mine


def flip_a_byte(file):
    before = file.stat()
    with file.open("r+b") as opened:
        opened.seek(before.st_size // 2)
        opened.write(b"\xff")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("size", [100, 9 * 2**20])
@pytest.mark.parametrize("name", ["part.o", ".kettle-checksums.json"])
@pytest.mark.parametrize("damage", [flip_a_byte, Path.unlink, lambda file: os.truncate(file, 9)])
def test_a_damaged_entry_is_a_miss_and_is_replaced(tmp_path, product, size, name, damage):
    product.write_bytes(bytes(size))
    cache = Cache(tmp_path)
    entry = cache.publish(KEY, [product])
    assert cache.find(KEY) == entry
    (entry / name).chmod(0o644)
    damage(entry / name)
    assert cache.find(KEY) is None
    assert cache.publish(KEY, [product]) == cache.find(KEY) == entry
    assert (entry / "part.o").read_bytes() == bytes(size)
    assert list(entry.parent.iterdir()) == [entry]


def test_a_hit_reads_a_large_file_only_when_that_is_due(tmp_path, product):
    def bytes_read_by_a_hit():
        before = int(Path("/proc/thread-self/io").read_text().split()[1])
        assert cache.find(KEY)
        return int(Path("/proc/thread-self/io").read_text().split()[1]) - before

    product.write_bytes(bytes(9 * 2**20))
    cache = Cache(tmp_path)
    entry = cache.publish(KEY, [product])
    time.sleep(0.02)  # a file's times are coarse
    os.utime(entry / ".kettle-checksums.json", (0, 0))
    assert bytes_read_by_a_hit() > 9 * 2**20
    assert bytes_read_by_a_hit() < 2**20


@pytest.mark.parametrize("warm", [True, False])
def test_a_cache_that_cannot_be_written_gets_one_line_with_the_remedy(product, warm):
    with tempfile.TemporaryDirectory() as name:
        cache, user = Cache(Path(name)), os.geteuid()
        uses = [cache.prepare, lambda: cache.publish(KEY, [product]), cache.lock(KEY, 1).__enter__]
        if warm:
            cache.publish(KEY, [product])
            uses += [cache.clear, *([lambda: cache.find(KEY)] if user == 0 else [])]
        subprocess.run(["chmod", "-R", "a+rX,a-w", name], check=True)
        os.seteuid(user or 65534)  # root may write anywhere
        try:
            for use in uses:
                with pytest.raises(MachineError, match=r"\ACannot write .* in KETTLE_CACHE_DIR.\Z"):
                    use()
        finally:
            os.seteuid(user)


def test_a_judge_refuses_such_a_cache_at_the_start(product):
    refusal = pytest.raises(MachineError, match=r"\ACannot write to the cache .*CACHE_DIR.\Z")
    with LocalExecutor("cpu", cache_dir=product) as executor, refusal:
        asyncio.run(executor.machine())
