"""Episodes as chat messages. A call's arguments are an object, as most chat templates need.

OpenAI's API, and the templates of DeepSeek V3, have them as JSON text.
"""

from collections.abc import Iterator, Sequence

from kettle.agent.model import Step
from kettle.agent.providers.api import Json, arguments_object, arguments_text
from kettle.records.events import EpisodeStarted, FeedbackSent, ModelReplied, ToolFinished


def chat_tools(started: EpisodeStarted) -> list[Json]:
    return [{"type": "function", "function": tool.model_dump()} for tool in started.tools]


def chat_messages(
    started: EpisodeStarted, steps: Sequence[Step], as_text: bool = False
) -> list[Json]:
    prompt = started.user_prompt
    # After a restart. Many chat templates refuse two user messages in a row.
    if steps and isinstance(steps[0], FeedbackSent):
        prompt, steps = f"{prompt}\n\n{steps[0].text}", steps[1:]
    return [
        {"role": "system", "content": started.system_prompt},
        {"role": "user", "content": prompt},
        *(chat_message(step, as_text) for step in steps),
    ]


def chat_message(step: Step, as_text: bool = False) -> Json:
    if isinstance(step, ToolFinished):
        return {"role": "tool", "tool_call_id": step.call_id, "content": step.text}
    if isinstance(step, FeedbackSent):
        return {"role": "user", "content": step.text}
    message: Json = {"role": "assistant", "content": step.reply.text}
    if step.reply.reasoning:
        message["reasoning_content"] = step.reply.reasoning
    if step.reply.calls:
        written = arguments_text if as_text else arguments_object
        message["tool_calls"] = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": written(call.arguments)},
            }
            for call in step.reply.calls
        ]
    return message


def contexts(steps: Sequence[Step]) -> Iterator[list[Step]]:
    """The steps, split wherever the context was full and the conversation began again."""
    parts: list[list[Step]] = [[]]
    for index, step in enumerate(steps):
        if isinstance(step, FeedbackSent) and step.restart:
            parts.append([])
        if isinstance(step, ModelReplied):
            # A call after the submission, or a cancelled one, has no result. Trainers refuse that.
            after = steps[index + 1 : index + 1 + len(step.reply.calls)]
            answered = sum(
                isinstance(each, ToolFinished) and each.turn == step.turn for each in after
            )
            if step.reply.calls and not answered and not step.reply.text:
                continue
            reply = step.reply.model_copy(update={"calls": step.reply.calls[:answered]})
            step = step.model_copy(update={"reply": reply})
        parts[-1].append(step)
    return (part for part in parts if any(isinstance(step, ModelReplied) for step in part))
