"""The options of `kettle run` that describe the model and the episode."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kettle.backends.table import BACKENDS, BackendName
from kettle.cli.options import split_names, spread
from kettle.common.errors import UsageError

if TYPE_CHECKING:
    from kettle.agent.model import ModelConfig
    from kettle.agent.plan import Plan
    from kettle.records.events import Prices, StartingPoint
    from kettle.records.job import Settings


def _option(metavar: str, help_text: str, default: str | bool = False) -> Any:
    return typer.Option(metavar=metavar, help=help_text, show_default=default)


BackendOption = Annotated[
    BackendName | None,
    _option("|".join(BACKENDS), "What to write.", "cuda on a GPU, else cpp"),
]


@dataclass(frozen=True)
class ModelChoice:
    model: Annotated[
        str,
        _option(
            "SPEC",
            "openai/NAME, chat/NAME or anthropic/NAME; or, with no language model, "
            "shipped or replay/EVENTS.jsonl.",
        ),
    ]
    base_url: Annotated[str | None, _option("URL", "Another server for the API.")] = None
    key_variable: Annotated[
        str | None, _option("NAME", "The variable that holds the server's key.")
    ] = None
    deployment: Annotated[str | None, _option("NAME", "The model's name at the server.")] = None
    api_version: Annotated[str | None, _option("VERSION", "For Azure's dated APIs.")] = None
    reasoning_effort: Annotated[
        str | None, _option("LEVEL", "Such as low or high; off asks for no reasoning.")
    ] = None
    temperature: Annotated[float | None, _option("T", "For sampling.")] = None
    top_p: Annotated[float | None, _option("P", "For sampling.")] = None
    max_output_tokens: Annotated[int | None, _option("N", "For one reply.")] = None
    extra_body: Annotated[str | None, _option("JSON", "More fields for each request.")] = None
    prices: Annotated[
        str | None, _option("input=N,output=N", "In US dollars for a million tokens.")
    ] = None

    def config(self) -> "ModelConfig":
        from kettle.agent.model import ModelConfig
        from kettle.records.base import parse_user_input

        values = vars(self) | {
            "extra_body": _json_object(self.extra_body or ""),
            "prices": None if self.prices is None else _prices(self.prices),
        }
        return parse_user_input(ModelConfig, spec=values.pop("model"), **values)


@dataclass(frozen=True)
class EpisodeChoice:
    backend: BackendOption = None
    tools: Annotated[
        str | None, _option("NAME[,NAME]", "single, default, all, tools, or one_shot.", "default")
    ] = None
    start_from: Annotated[
        Path | None, _option("FILE", "A solution to improve on; a second baseline.")
    ] = None
    source_gpu: Annotated[
        str | None, _option("NAME", "The GPU that it was written for, to have it ported.")
    ] = None
    max_turns: Annotated[int | None, _option("N", "Replies of the model.", "10")] = None
    max_tool_calls: Annotated[int | None, _option("N", "Other than the submission.", "30")] = None
    max_tokens: Annotated[int | None, _option("N", "Input and output, for one problem.")] = None
    max_cost: Annotated[float | None, _option("DOLLARS", "For one problem.")] = None
    request_timeout: Annotated[float | None, _option("SECONDS", "For one reply.", "600")] = None
    episode_timeout: Annotated[float | None, _option("SECONDS", "For one problem.", "3600")] = None
    max_retries: Annotated[
        int | None, _option("N", "Of a request that the provider failed.", "6")
    ] = None
    no_fallback: Annotated[
        bool, typer.Option("--no-fallback", help="Grade nothing but a submission.")
    ] = False
    hide_speedup: Annotated[
        bool, typer.Option("--hide-speedup", help="Keep the reference's time from the model.")
    ] = False
    prompts: Annotated[Path | None, _option("DIR", "Templates that replace kettle's own.")] = None

    def plan(self, model: "ModelConfig", settings: "Settings") -> "Plan":
        from kettle.agent.plan import Plan
        from kettle.records.base import parse_user_input
        from kettle.records.events import Budget

        limits = {
            "max_turns": self.max_turns,
            "max_tool_calls": self.max_tool_calls,
            "max_tokens": self.max_tokens,
            "max_cost_usd": self.max_cost,
            "request_timeout_s": self.request_timeout,
            "episode_timeout_s": self.episode_timeout,
            "max_retries": self.max_retries,
        }
        return Plan(
            model=model,
            backend=self.backend,
            tools=self.tools,
            settings=settings,
            budget=parse_user_input(Budget, **{k: v for k, v in limits.items() if v is not None}),
            start=self._start(settings),
            fallback=not self.no_fallback,
            hide_speedup=self.hide_speedup,
            prompts=self.prompts,
        )

    def _start(self, settings: "Settings") -> "StartingPoint | None":
        from kettle.problems.source import clean_solution, read_source
        from kettle.records.events import StartingPoint

        if self.start_from is None:
            if self.source_gpu:
                raise UsageError("--source-gpu needs --start-from, the kernel to port.")
            return None
        source = clean_solution(read_source(self.start_from, settings.limits.source_bytes))
        return StartingPoint(source=source, gpu=self.source_gpu)


def _json_object(text: str) -> dict[str, Any]:
    from kettle.tools.arguments import BadArguments, parse_arguments

    try:
        return parse_arguments(text)
    except BadArguments:
        raise UsageError('--extra-body takes a JSON object, such as {"top_k": 20}.') from None


def _prices(text: str) -> "Prices":
    from kettle.records.base import parse_user_input
    from kettle.records.events import Prices

    pairs = (entry.partition("=") for entry in split_names(text))
    prices = {name.strip(): price for name, _, price in pairs}
    if not {"input", "output"} <= set(prices):
        raise UsageError("--prices needs both prices, such as input=1.25,output=10.")
    return parse_user_input(Prices, **prices)


with_model = spread(ModelChoice, "model_choice")
with_episode = spread(EpisodeChoice, "episode")
