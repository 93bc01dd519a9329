"""No language model: takes a built-in problem's tuned solution through the real tools."""

import json
from collections.abc import Sequence

from kettle.agent.code_block import fenced
from kettle.agent.model import Conversation
from kettle.backends.table import BACKENDS
from kettle.common.errors import UsageError, spell
from kettle.problems.catalog import builtin_problems, shipped_solution
from kettle.records.events import SUBMIT, Reply, ToolCall
from kettle.records.job import Problem
from kettle.tools.arguments import KernelArguments
from kettle.tools.table import TOOLS

LABEL = "No language model wrote this: it is the tuned solution that ships with kettle."


class Shipped:
    async def reply(self, conversation: Conversation) -> Reply:
        started, turn = conversation.started, conversation.turn
        solution = tuned_solution(started.problem, started.backend)
        if not started.tools:
            return Reply(text=f"{LABEL}\n\n{fenced(solution)}")
        checks = [tool for tool in started.tools if tool.name != SUBMIT]
        room = min(started.budget.max_turns - 1, started.budget.max_tool_calls)
        submit = next(tool for tool in started.tools if tool.name == SUBMIT)
        tool = checks[turn - 1] if turn <= min(room, len(checks)) else submit
        takes_kernel = issubclass(TOOLS[tool.name].arguments, KernelArguments)
        arguments = {"kernel_code": solution} if takes_kernel else {}
        call = ToolCall(id=f"call_{turn}", name=tool.name, arguments=json.dumps(arguments))
        return Reply(text=LABEL if turn == 1 else "", calls=(call,))

    async def aclose(self) -> None:
        pass


def tuned_backend(problems: Sequence[Problem], device: str) -> str | None:
    """The device's first backend in which all of them are solved."""
    for name, backend in BACKENDS.items():
        if backend.device == device and all(shipped_solution(each, name) for each in problems):
            return name
    return None


def tuned_solution(problem: Problem, backend: str) -> str:
    if solution := shipped_solution(problem, backend):
        return solution
    if others := [other for other in BACKENDS if shipped_solution(problem, other)]:
        raise UsageError(
            f"kettle ships no {backend} solution for {problem.name}, only {' and '.join(others)}. "
            f"Choose one with {spell('backend')}."
        )
    if any(problem.source == builtin.source for builtin in builtin_problems()):
        raise UsageError(
            f"kettle ships no solution for {problem.name}. Leave that problem out, "
            f"or name a language model with {spell('model')}."
        )
    raise UsageError(
        f"`shipped` has solutions for the built-in problems only, and {problem.name} is not one. "
        f"Name a language model with {spell('model')}."
    )
