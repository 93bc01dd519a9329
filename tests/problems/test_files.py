"""`FILES`: what counts as a declaration, and where its files may come from and go."""

import hashlib
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kettle.common.errors import UsageError
from kettle.problems.catalog import find_problem
from kettle.problems.files import copy_file, declared_files

DIGEST = hashlib.sha256(b"weights").hexdigest()


@given(st.text("ab./\\\0 é", max_size=6), st.sampled_from([DIGEST, "../" + DIGEST[3:], "", 7]))
def test_a_declared_file_is_a_plain_name_and_a_hash(name, digest):
    for found, its_digest in declared_files(f"FILES = {{{name!r}: {digest!r}}}").items():
        assert Path("folder", found).parent == Path("folder") and found != ".."
        assert its_digest == DIGEST


@pytest.mark.parametrize("value", ["['a.txt']", "glob('*')", "{[]: 1}", "{'a': 'b'}", "("])
def test_another_use_of_the_name_declares_nothing(value):
    assert declared_files(f"FILES = {value}") == {}


def test_a_file_that_has_moved_is_found_when_its_problem_is_read_again(tmp_path, cache_dir):
    (old := tmp_path / "old").mkdir()
    (old / "w.pt").write_bytes(b"weights")
    (old / "p.py").write_text(f"FILES = {{'w.pt': '{DIGEST}'}}")
    find_problem(str(old / "p.py"))
    new = old.rename(tmp_path / "new")
    with pytest.raises(UsageError, match="kettle problems"):
        copy_file("w.pt", DIGEST, cache_dir, tmp_path, 100)
    find_problem(str(new / "p.py"))
    copy_file("w.pt", DIGEST, cache_dir, tmp_path, 100)
    assert (tmp_path / "w.pt").read_bytes() == b"weights"


def test_a_file_of_the_users_in_the_links_place_is_kept(tmp_path, monkeypatch):
    monkeypatch.setenv("KETTLE_CACHE_DIR", str(tmp_path))
    (theirs := tmp_path / "files" / DIGEST).parent.mkdir()
    theirs.write_text("mine")
    (tmp_path / "w.pt").write_text("weights")
    (problem := tmp_path / "p.py").write_text(f"FILES = {{'w.pt': {DIGEST!r}}}")

    find_problem(str(problem))
    assert theirs.read_text() == "mine"
