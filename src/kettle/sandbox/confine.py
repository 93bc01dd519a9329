"""From a fresh fork to a confined program.

supervisor      outside: watches the limits, collects the output, kills the group
 └ first    leads the process group; process 1 of the namespace, where there is one
    └ the program
"""

import os
import resource
import signal
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from kettle.sandbox import landlock, libc, namespaces, seccomp
from kettle.sandbox.launch import LaunchRequest
from kettle.sandbox.policy import Policy

Entry = Callable[[int], None]  # takes the descriptor of its channel to the judge

SIGNAL_STATUS_BASE = 128


def run_and_exit(work: Callable[[], int]) -> NoReturn:
    """End a forked child here, so that it can never return into its parent's loop."""
    status = 1
    try:
        status = work()
    except BaseException:  # noqa: BLE001
        traceback.print_exc()
    finally:
        try:
            sys.stdout.flush()
            sys.stderr.flush()
        finally:
            os._exit(status)


def be_first(launch: LaunchRequest, entry: Entry, channel: int, confined: int, alive: int) -> int:
    """Start the program and pass on its status.

    A byte on the pipe `confined` says that all layers hold; `alive` closes when this ends.
    """
    libc.die_with_parent()
    os.setsid()
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    if "namespaces" in launch.policy.layers:
        namespaces.isolate(launch.policy)
    libc.drop_privileges()
    program = os.fork()
    if program == 0:
        os.close(alive)
        run_and_exit(lambda: _be_program(launch, entry, channel, confined))
    os.close(channel)
    os.close(confined)
    while True:
        child, status = os.wait()
        if child == program:
            code = os.waitstatus_to_exitcode(status)
            return SIGNAL_STATUS_BASE - code if code < 0 else code


def _be_program(launch: LaunchRequest, entry: Entry, channel: int, confined: int) -> int:
    policy = launch.policy
    libc.die_with_parent()
    os.chdir(policy.scratch)
    os.environ.update(HOME=str(policy.scratch), TMPDIR=str(policy.scratch), **launch.env)
    if "rlimits" in policy.layers:
        _set_resource_limits(policy)
    if "landlock" in policy.layers:
        landlock.restrict(policy)
    if "seccomp" in policy.layers:
        seccomp.restrict(policy)
    os.write(confined, b"1")
    os.close(confined)
    if launch.argv:
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        os.set_inheritable(channel, launch.takes_channel)
        try:
            os.execvp(launch.argv[0], [*launch.argv, *[str(channel)] * launch.takes_channel])
        except OSError as error:
            print(f"{launch.argv[0]}: {error.strerror}", file=sys.stderr)
            return 127
    entry(channel)
    return 0


def _set_resource_limits(policy: Policy) -> None:
    """Hard stops behind the supervisor's polling. RLIMIT_AS is left alone, since it breaks CUDA."""
    # One byte over, so that the supervisor sees the limit passed and names it.
    limits = {resource.RLIMIT_CORE: 0, resource.RLIMIT_FSIZE: policy.scratch_bytes + 1}
    if "namespaces" in policy.layers:  # otherwise it would count all of the user's processes
        threads = 8 * (os.cpu_count() or 1) + 256
        limits[resource.RLIMIT_NPROC] = 2 * policy.processes + threads
    for name, value in limits.items():
        _, ceiling = resource.getrlimit(name)
        allowed = value if ceiling == resource.RLIM_INFINITY else min(value, ceiling)
        resource.setrlimit(name, (allowed, allowed))
    Path("/proc/self/oom_score_adj").write_text("1000")  # die before the judge does
