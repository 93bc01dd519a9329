"""The messages between a judge, the fork server and each child's supervisor."""

from typing import Literal

from kettle.records.base import Record
from kettle.sandbox.policy import Policy

Limit = Literal["memory", "processes", "scratch", "output"]


class LaunchRequest(Record):
    policy: Policy
    env: dict[str, str]
    argv: tuple[str, ...] = ()  # none: call the fork server's preloaded entry point
    takes_channel: bool = False  # the channel's descriptor is appended to argv


class Started(Record):
    group: int | None  # None: confinement failed, so nothing ran


class Ended(Record):
    status: int  # negative: ended by that signal
    output: str
    limit: Limit | None = None
    host_out_of_memory: bool = False  # the kernel killed it, though it was within its limit
