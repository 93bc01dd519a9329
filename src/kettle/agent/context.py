"""What a model is sent of its episode so far, and when old tool output is trimmed.

A trim changes the start of the conversation, so the provider's cache is lost. Hence it is rare, and
takes all the old output at once.
"""

from kettle.agent.model import Step
from kettle.common.units import duration
from kettle.records.events import ContextTrimmed, ModelReplied, ToolFinished
from kettle.records.result import Result
from kettle.runs.episode_log import EpisodeLog

CHARS_PER_TOKEN = 3
KEPT_CHARS = 200  # enough for a verdict, or the first line of an error
LEAST_SAVING = 0.1  # of the limit


def shown(log: EpisodeLog) -> tuple[Step, ...]:
    steps, trim = log.messages[log.restarted_at :], log.trimmed
    return tuple(_trimmed(step, trim) if trim else step for step in steps)


def trim_if_due(log: EpisodeLog) -> None:
    limit = log.started.budget.context_tokens
    if limit and _tokens(log) > limit:
        _trim(log, kept_turns=2, limit=limit)


def trim_after_overflow(log: EpisodeLog) -> bool:
    """False if that would save too little."""
    return _trim(log, kept_turns=1, limit=_tokens(log))


def _trim(log: EpisodeLog, kept_turns: int, limit: float) -> bool:
    trim = ContextTrimmed(turn=log.turn, before_turn=log.turn + 1 - kept_turns)
    after = (_trimmed(step, trim) for step in log.messages[log.restarted_at :])
    saved_chars = sum(map(chars_of, shown(log))) - sum(map(chars_of, after))
    if is_worth_it := saved_chars / CHARS_PER_TOKEN > LEAST_SAVING * limit:
        log.record(trim)
    return is_worth_it


def _trimmed(step: Step, trim: ContextTrimmed) -> Step:
    if isinstance(step, ModelReplied) and step.turn <= trim.turn:
        # Its count no longer tells the size of the conversation.
        return step.model_copy(update={"reply": step.reply.model_copy(update={"usage": None})})
    if isinstance(step, ToolFinished) and step.turn < trim.before_turn:
        timed = step.outcome if isinstance(step.outcome, Result) and step.outcome.timing else None
        time = f"\nMedian: {duration(timed.medians_us[0])}" if timed else ""
        kernel = f"\nKernel id: {step.kernel_id}" if step.kernel_id else ""
        text = f"{step.text[:KEPT_CHARS]} [old output trimmed]{time}{kernel}"
        return step.model_copy(update={"text": min(step.text, text, key=len)})
    return step


def _tokens(log: EpisodeLog) -> float:
    """Of the next request: the provider's latest count, and a guess at the rest."""
    chars = 0
    for step in reversed(shown(log)):
        if isinstance(step, ModelReplied) and (usage := step.reply.usage):
            return usage.input_tokens + usage.output_tokens + chars / CHARS_PER_TOKEN
        chars += chars_of(step)
    return (chars + len(log.started.system_prompt + log.started.user_prompt)) / CHARS_PER_TOKEN


def chars_of(step: Step) -> int:
    if isinstance(step, ModelReplied):
        return len(step.reply.text) + sum(len(call.arguments) for call in step.reply.calls)
    return len(step.text)
