"""Choosing some of the problems in a folder or a suite."""

import re
from collections.abc import Callable
from typing import Annotated

from pydantic import PlainValidator

from kettle.common.errors import UsageError
from kettle.problems.catalog import find_problems
from kettle.records.base import Record
from kettle.records.job import Problem
from kettle.records.options import Option, read_names


def _numbers(value: object) -> range:
    found = re.fullmatch(r"([0-9]{1,5})(?:-([0-9]{1,5}))?", str(value))
    if not found or int(found[1]) > int(found[2] or found[1]):
        raise ValueError('must be a number, or a range such as "4-7"')
    return range(int(found[1]), int(found[2] or found[1]) + 1)


Numbers = tuple[Annotated[range, PlainValidator(_numbers)], ...]


class Selection(Record):
    levels: Annotated[
        Numbers, Option("Of a folder: only these levels.", "N[,N-M]", "level", read=read_names)
    ] = ()
    variant: Annotated[str | None, Option("Only this variant.", "NAME")] = None
    ids: Annotated[
        Numbers, Option("Only the problems with these numbers.", "N[,N-M]", "id", read=read_names)
    ] = ()

    def find(self, spec: str, skip: Callable[[UsageError], None] | None = None) -> list[Problem]:
        levels, ids = set().union(*self.levels), set().union(*self.ids)
        return find_problems(spec, levels=levels, variant=self.variant, ids=ids, skip=skip)
