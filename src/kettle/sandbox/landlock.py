"""Landlock: an allow-list of files that needs no privilege, and no signals to outsiders."""

import errno
import os
import shutil
import struct
import uuid
from collections.abc import Iterator
from pathlib import Path

from kettle.sandbox import libc
from kettle.sandbox.policy import Policy

_SYS_CREATE_RULESET, _SYS_ADD_RULE, _SYS_RESTRICT_SELF = 444, 445, 446
_ASK_VERSION = 1
_PATH_BENEATH = 1

_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_FOLDER = 1, 2, 4, 8
_TRUNCATE, _DEVICE_IOCTL = 1 << 14, 1 << 15
_READ = _EXECUTE | _READ_FILE | _READ_FOLDER
_FILE_RIGHTS = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE | _DEVICE_IOCTL
_RIGHTS_BY_VERSION = {1: 13, 2: 14, 3: 15, 4: 15}  # later versions have 16 that we use
_SCOPE_SOCKETS_AND_SIGNALS = 3

# The ABIs of Linux 6.2 and 6.12. Before them, seccomp stands in.
COVERS_TRUNCATION, COVERS_SIGNALS = 3, 6


def version() -> int:
    """The kernel's ABI, or 0 without Landlock."""
    try:
        return libc.call("syscall", _SYS_CREATE_RULESET, None, 0, _ASK_VERSION)
    except OSError:
        return 0


def restrict(policy: Policy) -> None:
    abi = version()
    handled = (1 << _RIGHTS_BY_VERSION.get(abi, 16)) - 1
    scopes = _SCOPE_SOCKETS_AND_SIGNALS if abi >= COVERS_SIGNALS else 0
    attributes = struct.pack("QQQ", handled, 0, scopes)
    ruleset = libc.call("syscall", _SYS_CREATE_RULESET, attributes, len(attributes), 0)

    def allow(path: Path, rights: int) -> int:
        descriptor = os.open(path, os.O_PATH)
        rule = struct.pack(
            "=Qi", rights & handled & (handled if path.is_dir() else _FILE_RIGHTS), descriptor
        )
        libc.call("syscall", _SYS_ADD_RULE, ruleset, _PATH_BENEATH, rule, 0)
        return descriptor

    for path, rights in _rules(policy, handled):
        os.close(allow(path, rights))
    # The CUDA driver names its threads here. The descriptor stays open because the rule is tied
    # to an inode, and /proc makes a new one once the old is unused.
    allow(Path("/proc/self/task"), _READ | _WRITE_FILE | _TRUNCATE)
    libc.call("syscall", _SYS_RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


def let_files_move() -> None:
    """The first ABI refuses every move between folders, which is how Triton fills its cache."""
    if version() != 1:
        return
    rename = os.replace

    def move(source: str, target: str, **folders: int | None) -> None:
        try:
            rename(source, target, **folders)
        except OSError as error:
            if error.errno != errno.EXDEV or folders:
                raise
            beside = f"{os.fsdecode(target)}.{uuid.uuid4().hex}"  # so that it still appears whole
            shutil.copy2(source, beside, follow_symlinks=False)
            rename(beside, target)
            Path(os.fsdecode(source)).unlink()

    vars(os).update(rename=move, replace=move)


def _rules(policy: Policy, everything: int) -> Iterator[tuple[Path, int]]:
    hidden = [path.resolve() for path in policy.hidden]
    for path in {path.resolve() for path in policy.readable}:
        yield from _readable_without(path, hidden)
    # The children's own task folders do not exist yet. In a private /proc, only those are writable.
    for_children = policy.children_use_gpu and "namespaces" in policy.layers
    yield Path("/proc"), _READ | _WRITE_FILE | _TRUNCATE if for_children else _READ
    for device in policy.devices:
        yield device, _FILE_RIGHTS | _READ_FOLDER
    yield policy.scratch, everything
    if "namespaces" in policy.layers:  # otherwise it is shared with the host
        yield Path("/dev/shm"), everything


def _readable_without(path: Path, hidden: list[Path]) -> Iterator[tuple[Path, int]]:
    """Rules only add rights, so a folder with a hidden part is allowed entry by entry."""
    if not any(path in secret.parents for secret in hidden):
        yield path, _READ
        return
    yield path, _READ_FOLDER
    for entry in path.iterdir():
        if entry not in hidden and not entry.is_symlink():
            yield from _readable_without(entry, hidden)
