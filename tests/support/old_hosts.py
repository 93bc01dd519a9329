"""Makes kettle's processes believe in an older or a stricter host.

Linux keeps to the Landlock ABI that a ruleset is written for, so what the guards then do is real.
"""

_SITE = """\
import errno, sys

if "kettle.sandbox.fork_server" in sys.orig_argv or "kettle.worker.main" in sys.orig_argv:
    from kettle.sandbox import libc

    real = libc.call

    def call(function, *arguments):
        if function == "syscall" and arguments[0] in (442, 444) and not {landlock}:
            raise OSError(errno.ENOSYS, "neither mount_setattr nor Landlock")
        if function == "syscall" and arguments == (444, None, 0, 1):
            return min({landlock}, real(function, *arguments))
        if function == "unshare" and not {namespaces}:
            raise OSError(errno.EPERM, "no namespaces")
        return real(function, *arguments)

    libc.call = call
"""


def pretend(patch, folder, *, landlock, namespaces):
    """`landlock` is the ABI. With 0, the kernel also lacks `mount_setattr`, as before 5.12."""
    (folder / "dist-packages").mkdir()
    site = _SITE.format(landlock=landlock, namespaces=namespaces)
    (folder / "dist-packages/sitecustomize.py").write_text(site)
    patch.setenv("PYTHONPATH", str(folder / "dist-packages"), prepend=":")
    patch.syspath_prepend(folder / "dist-packages")  # which makes it readable in a sandbox
