"""A system-call filter for what the other layers leave open, or cannot close on this host."""

import ctypes
import errno
import os
import socket
import struct
from collections.abc import Sequence

from kettle.sandbox import landlock, libc
from kettle.sandbox.policy import Policy

Steps = list[bytes]
Rules = dict[str, Steps]  # for each call; one that gets past its steps is allowed

_PR_SET_SECCOMP, _FILTER_MODE = 22, 2
_LOAD, _AND, _JUMP_IF_EQUAL, _JUMP_IF_AT_LEAST, _RETURN = 0x20, 0x54, 0x15, 0x35, 0x06
_NUMBER_OFFSET, _ARCHITECTURE_OFFSET, _ARGUMENTS_OFFSET = 0, 4, 16
_ALLOW, _ERRNO = 0x7FFF0000, 0x00050000
_X32_CALLS = 0x40000000
_WORD = 0xFFFFFFFF
_SOCKET_TYPE_BITS = 0xF
_F_SETOWN, _F_SETOWN_EX, _FIOSETOWN, _SIOCSPGRP = 8, 15, 0x8901, 0x8902
_FS_IOC_SETFLAGS, _FS_IOC_FSSETXATTR = 0x40086602, 0x401C5820

_ARCHITECTURES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}
# Each call's number on x86-64 and on arm64.
_CHANGES_METADATA: dict[str, tuple[int, int | None]] = {
    "chmod": (90, None),
    "fchmod": (91, 52),
    "chown": (92, None),
    "fchown": (93, 55),
    "lchown": (94, None),
    "utime": (132, None),
    "setxattr": (188, 5),
    "lsetxattr": (189, 6),
    "fsetxattr": (190, 7),
    "removexattr": (197, 14),
    "lremovexattr": (198, 15),
    "fremovexattr": (199, 16),
    "utimes": (235, None),
    "fchownat": (260, 54),
    "futimesat": (261, None),
    "fchmodat": (268, 53),
    "utimensat": (280, 88),
    "fchmodat2": (452, 452),
    "setxattrat": (463, 463),
    "removexattrat": (466, 466),
    "file_setattr": (469, 469),
}
_NUMBERS = _CHANGES_METADATA | {
    "open": (2, None),
    "ioctl": (16, 29),
    "socket": (41, 198),
    "connect": (42, 203),
    "socketpair": (53, 199),
    "kill": (62, 129),
    "fcntl": (72, 25),
    "truncate": (76, 45),
    "ptrace": (101, 117),
    "setpgid": (109, 154),
    "setsid": (112, 157),
    "rt_sigqueueinfo": (129, 138),
    "tkill": (200, 130),
    "tgkill": (234, 131),
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
    "openat": (257, 56),
    "rt_tgsigqueueinfo": (297, 240),
    "prlimit64": (302, 261),
    "process_vm_readv": (310, 270),
    "process_vm_writev": (311, 271),
    "pidfd_send_signal": (424, 424),
    "io_uring_setup": (425, 425),
    "openat2": (437, 437),
    "pidfd_getfd": (438, 438),
}
_REFUSED = (
    *("ptrace", "process_vm_readv", "process_vm_writev", "pidfd_getfd"),
    *("add_key", "request_key", "keyctl"),
    "io_uring_setup",  # it would get around this filter
)
# Everything stays in one process group, which can be counted, paused and killed as one.
# These succeed without effect, since build tools stop when they fail.
_IGNORED = ("setsid", "setpgid")


def restrict(policy: Policy) -> None:
    tables = [dict.fromkeys(_REFUSED, _answer(errno.EPERM)), dict.fromkeys(_IGNORED, _answer(0))]
    if "namespaces" not in policy.layers:
        version = landlock.version() if "landlock" in policy.layers else 0
        tables.append(_on_a_shared_host())
        if version < landlock.COVERS_TRUNCATION:
            tables.append(_against_truncation())
        if version < landlock.COVERS_SIGNALS:
            tables.append(_against_signals())

    machine = os.uname().machine
    column = list(_ARCHITECTURES).index(machine)
    program = [
        _step(_LOAD, _ARCHITECTURE_OFFSET),
        _step(_JUMP_IF_EQUAL, _ARCHITECTURES[machine], skip_if_true=1),
        *_answer(errno.ENOSYS),
        _step(_LOAD, _NUMBER_OFFSET),
        _step(_JUMP_IF_AT_LEAST, _X32_CALLS, skip_if_false=1),
        *_answer(errno.ENOSYS),
    ]
    for name, numbers in _NUMBERS.items():
        steps = [step for rules in tables for step in rules.get(name, ())]
        if steps and (number := numbers[column]):
            steps.append(_step(_RETURN, _ALLOW))
            program += [_step(_JUMP_IF_EQUAL, number, skip_if_false=len(steps)), *steps]
    program.append(_step(_RETURN, _ALLOW))

    code = ctypes.create_string_buffer(b"".join(program))
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    libc.call("prctl", _PR_SET_SECCOMP, _FILTER_MODE, header, 0, 0)


def _on_a_shared_host() -> Rules:
    """What only namespaces would close."""
    # The CUDA driver needs a Unix socket of its own. A datagram needs no `connect` to get out.
    local = _only(0, [socket.AF_UNIX])
    local += _only(1, [socket.SOCK_STREAM, socket.SOCK_SEQPACKET], _SOCKET_TYPE_BITS)
    return dict.fromkeys(_CHANGES_METADATA, _answer(0)) | {
        "ioctl": _never(1, [_FS_IOC_SETFLAGS, _FS_IOC_FSSETXATTR]),
        "socket": local,
        "socketpair": local,
        "connect": _answer(errno.EACCES),
        "prlimit64": _only(0, [0, os.getpid()]),
    }


def _against_truncation() -> Rules:
    """Linux also truncates a file that is opened without write access, which Landlock allows."""
    unwritable = [os.O_TRUNC | os.O_RDONLY, os.O_TRUNC | os.O_ACCMODE]
    return {
        "truncate": _answer(errno.EACCES),
        "open": _never(1, unwritable, os.O_TRUNC | os.O_ACCMODE),
        "openat": _never(2, unwritable, os.O_TRUNC | os.O_ACCMODE),
        "openat2": _answer(errno.ENOSYS),  # a filter cannot read its flags
    }


def _against_signals() -> Rules:
    """A filter cannot tell a child from a stranger, so only this process and its group are left."""
    to_itself = _only(0, [os.getpid()])
    return {
        **dict.fromkeys(("tkill", "tgkill", "rt_sigqueueinfo", "rt_tgsigqueueinfo"), to_itself),
        "kill": _only(0, [os.getpid(), 0, -os.getpgrp()]),
        "pidfd_send_signal": _answer(errno.ENOSYS),
        # These name the process that gets a descriptor's SIGIO.
        "fcntl": _never(1, [_F_SETOWN, _F_SETOWN_EX]),
        "ioctl": _never(1, [_FIOSETOWN, _SIOCSPGRP]),
    }


def _only(argument: int, values: Sequence[int], mask: int = _WORD) -> Steps:
    steps = _load(argument, mask)
    for index, value in enumerate(values):
        steps.append(_step(_JUMP_IF_EQUAL, value, skip_if_true=len(values) - index))
    return steps + _answer(errno.EACCES)


def _never(argument: int, values: Sequence[int], mask: int = _WORD) -> Steps:
    steps = _load(argument, mask)
    for value in values:
        steps += [_step(_JUMP_IF_EQUAL, value, skip_if_false=1), *_answer(errno.EACCES)]
    return steps


def _load(argument: int, mask: int) -> Steps:
    """The low word, which is all that Linux reads of an `int`."""
    return [_step(_LOAD, _ARGUMENTS_OFFSET + 8 * argument), _step(_AND, mask)]


def _answer(error: int) -> Steps:
    return [_step(_RETURN, _ERRNO | error)]


def _step(operation: int, value: int, skip_if_true: int = 0, skip_if_false: int = 0) -> bytes:
    return struct.pack("HBBI", operation, skip_if_true, skip_if_false, value & _WORD)
