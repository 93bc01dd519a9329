"""Episodes in Harbor's Agent Trajectory Interchange Format, which refuses keys of our own."""

from collections.abc import Sequence

from kettle.agent.model import Step
from kettle.agent.providers.api import Json, arguments_object, arguments_text
from kettle.records.events import EpisodeStarted, FeedbackSent, ModelReplied, ToolCall
from kettle.rl.trajectories.chat import chat_tools
from kettle.runs.totals import totals

SCHEMA_VERSION = "ATIF-v1.8"


def atif(name: str, started: EpisodeStarted, steps: Sequence[Step], extra: Json) -> Json:
    began = started.at.isoformat()
    written: list[Json] = [
        {"timestamp": began, "source": "system", "message": started.system_prompt},
        {"timestamp": began, "source": "user", "message": started.user_prompt},
    ]
    for step in steps:
        if isinstance(step, ModelReplied):
            written.append(_agent_step(step))
        elif isinstance(step, FeedbackSent):
            note = {"timestamp": step.at.isoformat(), "source": "user", "message": step.text}
            written.append(note | ({"extra": {"restart": True}} if step.restart else {}))
        else:
            results = written[-1].setdefault("observation", {"results": []})["results"]
            results.append({"source_call_id": step.call_id, "content": step.text})
    used = totals(steps)
    return {
        "schema_version": SCHEMA_VERSION,
        "session_id": name,
        "agent": {
            "name": "kettle",
            "version": started.machine.versions.get("kettle", "unknown"),
            "model_name": started.model,
            "tool_definitions": chat_tools(started),
        },
        "steps": [{"step_id": number, **step} for number, step in enumerate(written, start=1)],
        "final_metrics": _known(
            total_prompt_tokens=used.input_tokens,
            total_completion_tokens=used.output_tokens,
            total_cached_tokens=used.cached_tokens,
            total_cost_usd=used.cost_usd,
            total_steps=len(written),
        ),
        "extra": extra,
    }


def _agent_step(step: ModelReplied) -> Json:
    reply, metrics = step.reply, None
    if usage := reply.usage:
        metrics = _known(
            prompt_tokens=usage.input_tokens,
            completion_tokens=usage.output_tokens,
            cached_tokens=usage.cached_tokens,
            cost_usd=step.cost_usd,
            extra=_known(reasoning_tokens=usage.reasoning_tokens) or None,
        )
    return _known(
        timestamp=step.at.isoformat(),
        source="agent",
        message=reply.text,
        reasoning_content=reply.reasoning or None,
        tool_calls=[_tool_call(call) for call in reply.calls] or None,
        metrics=metrics,
    )


def _tool_call(call: ToolCall) -> Json:
    is_broken = call.arguments.strip() and arguments_text(call.arguments) != call.arguments
    return _known(
        tool_call_id=call.id,
        function_name=call.name,
        arguments=arguments_object(call.arguments),
        extra={"written_arguments": call.arguments} if is_broken else None,
    )


def _known(**values: object) -> Json:
    return {name: value for name, value in values.items() if value is not None}
