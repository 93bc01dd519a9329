"""A private view of the machine: own processes, no network, and only the policy's files."""

import ctypes
import errno
import fcntl
import os
import socket
import struct
from pathlib import Path

from kettle.sandbox import libc
from kettle.sandbox.mounts import read_mounts
from kettle.sandbox.policy import Policy

_NEW_MOUNTS = 0x00020000
_NEW_IPC = 0x08000000
_NEW_USERS = 0x10000000
_NEW_PIDS = 0x20000000
_NEW_NETWORK = 0x40000000

_READ_ONLY, _NO_SUID, _NO_DEV, _NO_EXEC = 1, 2, 4, 8
_REMOUNT, _BIND, _RECURSIVE, _PRIVATE = 0x20, 0x1000, 0x4000, 0x40000
_DETACH = 2
_SET_INTERFACE_FLAGS, _INTERFACE_UP = 0x8914, 1
_SYS_MOUNT_SETATTR = 442
_AT_FDCWD, _AT_RECURSIVE = -100, 0x8000
_SYS_PIVOT_ROOT = {"x86_64": 155, "aarch64": 41}


def enter_for_children() -> None:
    """The caller's next child becomes process 1 of its own tree, which ends with it."""
    user, group = os.geteuid(), os.getegid()
    libc.call("unshare", _NEW_USERS | _NEW_PIDS)
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
    Path("/proc/self/gid_map").write_text(f"{group} {group} 1")


def isolate(policy: Policy) -> None:
    """Called by that first child: leave the network, and swap the file system for a small one."""
    libc.call("unshare", _NEW_MOUNTS | _NEW_NETWORK | _NEW_IPC)
    if policy.loopback:
        _raise_loopback()
    _mount("none", Path("/"), flags=_RECURSIVE | _PRIVATE)
    # The new root is laid over the scratch folder, which stays reachable through this descriptor.
    scratch = os.open(policy.scratch, os.O_PATH)
    root = policy.scratch
    _mount("tmpfs", root, "tmpfs", _NO_SUID, "size=1m,mode=755")

    bound: set[Path] = set()
    for path in sorted({path.resolve() for path in policy.readable}):
        if bound.isdisjoint(path.parents):
            _bind_read_only(path, root)
            bound.add(path)
    for path in map(Path.resolve, policy.hidden):
        if _inside(root, path).is_dir() and path not in bound:
            _hide(path, root, [p for p in map(Path.resolve, policy.readable) if path in p.parents])
    for path in policy.readable:
        _copy_links(path, root)
    _make_dev(policy, root)
    _mount("proc", _mount_point(root, Path("/proc")), "proc", _NO_SUID | _NO_DEV | _NO_EXEC)
    _mount(f"/proc/self/fd/{scratch}", _mount_point(root, policy.scratch), flags=_BIND)
    os.close(scratch)
    for path in _host_settings(root / "proc", every=policy.children_use_gpu):
        if path.exists():
            _mount(str(path), path, flags=_BIND | _RECURSIVE)
            _make_read_only(path)

    os.chdir(root)
    libc.call("syscall", _SYS_PIVOT_ROOT[os.uname().machine], b".", b".")
    libc.call("umount2", b".", _DETACH)
    _make_read_only(Path("/"), recursive=False)


def _host_settings(proc: Path, *, every: bool) -> list[Path]:
    """What root could write in /proc: the harmful parts, or `every` part that is no process's."""
    if every:
        return [path for path in proc.iterdir() if not (path.name.isdigit() or path.is_symlink())]
    return [proc / name for name in ("sys", "sysrq-trigger", "irq", "bus", "driver")]


def _raise_loopback() -> None:
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _INTERFACE_UP))


def _make_dev(policy: Policy, root: Path) -> None:
    for device in policy.devices:
        _mount(str(device), _mount_point(root, device), flags=_BIND | _RECURSIVE)
    options = f"size={policy.scratch_bytes},mode=700"
    _mount("tmpfs", _mount_point(root, Path("/dev/shm")), "tmpfs", _NO_SUID | _NO_DEV, options)
    (root / "dev/fd").symlink_to("/proc/self/fd")
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        (root / "dev" / name).symlink_to(f"/proc/self/fd/{number}")


def _hide(path: Path, root: Path, exceptions: list[Path]) -> None:
    _mount("tmpfs", _inside(root, path), "tmpfs", _NO_SUID | _NO_DEV, "size=64k,mode=755")
    for exception in exceptions:
        _bind_read_only(exception, root)


def _bind_read_only(path: Path, root: Path) -> None:
    target = _mount_point(root, path)
    _mount(str(path), target, flags=_BIND | _RECURSIVE)
    _make_read_only(target)


def _copy_links(path: Path, root: Path) -> None:
    """Repeat the symbolic links that lead to `path`, such as /lib to usr/lib."""
    for step in (*reversed(path.parents), path):
        link = step.parent.resolve() / step.name
        if link.is_symlink():
            copy = _inside(root, link)
            if not copy.is_symlink():
                copy.parent.mkdir(parents=True, exist_ok=True)
                copy.symlink_to(link.readlink())
            _copy_links(link.parent / link.readlink(), root)


def _inside(root: Path, path: Path) -> Path:
    return root / path.relative_to("/")


def _mount_point(root: Path, path: Path) -> Path:
    target = _inside(root, path)
    if not target.exists():
        if not root.is_mount():  # the judge has removed the folder, and this would make it again
            raise FileNotFoundError(root)
        target.parent.mkdir(parents=True, exist_ok=True)
        if path.is_dir() or not path.exists():
            target.mkdir()
        else:
            target.touch()
    return target


def _mount(source: str, target: Path, kind: str = "", flags: int = 0, options: str = "") -> None:
    arguments = (os.fsencode(source), bytes(target), kind.encode(), flags, options.encode())
    libc.call("mount", *arguments)


def _make_read_only(path: Path, *, recursive: bool = True) -> None:
    attributes = (ctypes.c_uint64 * 4)(_READ_ONLY | _NO_SUID)
    flags = _AT_RECURSIVE if recursive else 0
    size = ctypes.sizeof(attributes)
    try:
        libc.call("syscall", _SYS_MOUNT_SETATTR, _AT_FDCWD, bytes(path), flags, attributes, size)
    except OSError as error:
        if error.errno != errno.ENOSYS:
            raise
        # Before Linux 5.12, each mount is changed by itself.
        _remount_read_only(path)
        for mount in read_mounts() if recursive else ():
            if mount.point.is_relative_to(path) and os.access(mount.point, os.F_OK):
                _remount_read_only(mount.point)


def _remount_read_only(path: Path) -> None:
    flags = os.statvfs(path).f_flag
    if not flags & _READ_ONLY:
        kept = flags & (_NO_DEV | _NO_EXEC)  # a user namespace may not drop these
        _mount("none", path, flags=_REMOUNT | _BIND | _READ_ONLY | _NO_SUID | kept)
