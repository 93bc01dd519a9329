"""Derives a command's flags from the settings that its parameters stand for."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any, get_args

import typer

from kettle.cli.options import Offers, as_flag
from kettle.problems.selection import Selection
from kettle.records.job import Placement, Settings
from kettle.records.options import Setting, build, declared


def with_settings(command: Callable[..., None]) -> Callable[..., None]:
    """A parameter named plan, search, selection, settings or placement gets its record."""
    signature = inspect.signature(command).parameters
    owners: dict[str, type] = {"selection": Selection, "settings": Settings, "placement": Placement}
    makers: dict[str, Callable[[dict[str, Any]], object]] = {}
    if "plan" in signature:
        from kettle.agent.plan import Plan, make_plan  # other commands start their judge sooner

        owners["plan"], makers["plan"] = Plan, make_plan
    if "search" in signature:
        from kettle.search.options import Search

        owners["search"] = Search
    parameters = [each for name, each in signature.items() if name not in owners]
    groups: dict[str, dict[str, Setting]] = {}
    for name in (name for name in signature if name in owners):
        only, hidden = (*get_args(signature[name].annotation)[1:], Offers())[0]
        groups[name] = {k: s for k, s in declared(owners[name]).items() if k in only or not only}
        parameters += [_flag(key, each, key in hidden) for key, each in groups[name].items()]

    @functools.wraps(command)
    def wrapper(**arguments: Any) -> None:
        for name, group in groups.items():
            given = {key: _value(each, arguments.pop(key)) for key, each in group.items()}
            arguments[name] = makers.get(name, functools.partial(build, owners[name]))(given)
        command(**arguments)

    parameters = [each.replace(kind=inspect.Parameter.KEYWORD_ONLY) for each in parameters]
    parameters.sort(key=lambda each: each.default not in (..., each.empty))  # the required first
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {each.name: each.annotation for each in parameters}
    return wrapper


def _flag(keyword: str, setting: Setting, hidden: bool) -> inspect.Parameter:
    """Values stay text, which the record checks as it does for every other view."""
    option, field = setting.option, setting.field
    is_switch = field.annotation is bool
    flag = typer.Option(
        as_flag(("no_" if field.default is True else "") + (option.flag or keyword)),
        help=option.help,
        metavar=None if is_switch else option.metavar,
        show_default=setting.shown_default or False,
        hidden=hidden,
    )
    kind = bool if is_switch else list[str] | None if option.repeats else str | None
    default = ... if option.required else False if is_switch else None
    return inspect.Parameter(
        keyword, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, flag]
    )


def _value(setting: Setting, typed: object) -> object:
    """None for what was not given, so that it leaves a stored value as it is."""
    if setting.field.annotation is bool:
        return not setting.field.default if typed else None
    return None if typed == [] else typed
