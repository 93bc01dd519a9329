"""The one agent loop: ask the model, run its calls, and go on until it submits or runs out.

Each step is chosen from the episode's state, so the loop can start after any event.
"""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from kettle.agent.calls import Graded, ToolRunner
from kettle.agent.code_block import find_solution
from kettle.agent.model import Halted, OutOfReplies, ProviderFault
from kettle.agent.retries import PROVIDERS_TIME_SHARE, OutOfTime, RetryingClient
from kettle.agent.state import blameless_failure
from kettle.common.errors import KettleError, MachineError, UsageError
from kettle.records.events import (
    Ending,
    EpisodeEnded,
    FeedbackSent,
    ModelReplied,
    Reply,
    ToolFinished,
)
from kettle.records.result import Result
from kettle.records.totals import totals
from kettle.tools.table import SUBMIT

MAX_IDLE_TURNS = 3  # replies in a row with no call
WARN_AT_TURNS = 2
WARN_AT_CALLS = 2
WARN_AT_TIME_SHARE = 0.2


class Episode:
    def __init__(self, calls: ToolRunner) -> None:
        self._calls = calls
        self._journal = calls.journal
        self._prompts = calls.prompts
        self._state = calls.journal.state
        self._budget = self._state.started.budget

    async def play(self, client: RetryingClient) -> EpisodeEnded:
        """Play to the end, and log it. A fault that would end every episode is then raised."""
        while (ended := await self.advance()) is None:
            with self.logging_what_stops_it():
                if ended := await self._ask(client):
                    break
        return ended

    async def advance(self) -> EpisodeEnded | None:
        """Do all that the latest reply still calls for. None: the model is to be asked again."""
        with self.logging_what_stops_it():
            return await self._finish_turn()

    @contextmanager
    def logging_what_stops_it(self) -> Iterator[None]:
        try:
            yield
        except KettleError as error:
            self._record_if_possible("machine_error", str(error))
            raise
        except (asyncio.CancelledError, KeyboardInterrupt):
            self._record_if_possible("interrupted", "The episode was interrupted.")
            raise

    async def _finish_turn(self) -> EpisodeEnded | None:
        state = self._state
        if not state.replies:
            return None
        reply = state.replies[-1].reply
        if reply.stop == "refused":
            return await self._end("gave_up", "The model, or the provider's filter, refused.")
        if not state.started.tools:
            return await self._grade_code_block(reply)
        ended = await self._conclude(state.answers[-1]) if state.answers else None
        while state.pending and not ended:
            ended = await self._conclude(await self._calls.answer(state.pending[0]))
        ended = ended or await self._end_if_spent(reply)
        if not ended and not isinstance(state.steps[-1], FeedbackSent):
            self._give_feedback(reply)
        return ended

    async def _ask(self, client: RetryingClient) -> EpisodeEnded | None:
        """Log the next reply, or a restart after which it can be asked for, or the ending."""
        self._calls.report(f"turn {self._state.turn + 1}: waiting for the model")
        try:
            self._check_tokens_are_counted()
            await client.ask(self._journal)
        except Halted as halt:
            return self._record("interrupted", str(halt))
        except OutOfReplies:
            return await self._end("gave_up", "The recording ends without a submission.")
        except OutOfTime:
            return await self._end_out_of_time()
        except ProviderFault as fault:
            if fault.kind == "setup":
                self._record("provider_error", str(fault))
                raise UsageError(str(fault)) from None
            if fault.kind != "context_full":
                return await self._end("provider_error", str(fault))
            if not any(isinstance(step, ModelReplied) for step in self._state.conversation().steps):
                return await self._end("out_of_context", str(fault))
            self._restart()
        return None

    def _check_tokens_are_counted(self) -> None:
        sent = [each.reply for each in self._state.replies if each.reply.provider_items]
        is_capped = self._budget.max_tokens or self._budget.max_cost_usd
        if is_capped and sent and not any(reply.usage for reply in sent):
            message = "The server counts no tokens, so a cap on tokens or cost cannot be kept."
            raise ProviderFault("setup", message)

    async def _grade_code_block(self, reply: Reply) -> EpisodeEnded:
        if (solution := find_solution(reply.text)) is None:
            why = "was cut off before any" if reply.stop == "cut_off" else "holds no"
            return self._record("gave_up", f"The reply {why} code block.")
        graded = await self._calls.grade(solution)
        return self._record(ending_of(graded.result), graded.result.message, graded)

    async def _conclude(self, answer: ToolFinished) -> EpisodeEnded | None:
        """End the episode on a submission, or on a fault that no model could mend."""
        result = answer.outcome if isinstance(answer.outcome, Result) else None
        if answer.name == SUBMIT and result and answer.solution is not None:
            return await self._end(
                ending_of(result), result.message, Graded(answer.solution, result)
            )
        if failure := blameless_failure(answer.outcome):
            result = result or Result(**failure.model_dump())
            return self._record(ending_of(result), result.message, Graded(None, result))
        return None

    async def _end_if_spent(self, reply: Reply) -> EpisodeEnded | None:
        state, budget = self._state, self._budget
        could_only_submit = state.calls_left(before_turn=state.turn) == 0
        if could_only_submit and reply.calls and all(call.name != SUBMIT for call in reply.calls):
            return await self._end(
                "out_of_tool_calls", "No calls were left, and it did not submit."
            )
        latest = [each.reply for each in state.replies[-MAX_IDLE_TURNS:]]
        if sum(not each.calls and each.stop == "done" for each in latest) == MAX_IDLE_TURNS:
            return await self._end("gave_up", f"{MAX_IDLE_TURNS} replies in a row called no tool.")
        if state.turn >= budget.max_turns:
            return await self._end("out_of_turns", "The last turn passed with nothing submitted.")
        if not state.turns_of_tokens:
            spent = f"Nothing was submitted in {budget.max_tokens:,} tokens."
            return await self._end("out_of_tokens", spent)
        if not state.turns_of_money:
            spent = f"Nothing was submitted for ${budget.max_cost_usd:g}."
            return await self._end("out_of_money", spent)
        return await self._end_out_of_time() if state.seconds_left <= 0 else None

    async def _end_out_of_time(self) -> EpisodeEnded:
        limit_s, lost_s = self._budget.episode_timeout_s, self._state.lost_s
        if lost_s > PROVIDERS_TIME_SHARE * limit_s:
            message = f"The provider's faults took {lost_s:.1f} s of the episode's {limit_s:g} s."
            return await self._end("provider_error", message)
        return await self._end("out_of_time", f"Nothing was submitted in {limit_s:g} s.")

    def _give_feedback(self, reply: Reply) -> None:
        state = self._state
        if reply.stop == "paused" and not reply.calls:  # it goes on where it paused
            return
        if reply.stop == "context_full":
            self._restart()
            return
        notes = []
        if reply.stop == "cut_off":
            notes.append(self._prompts.feedback("cut_off"))
        elif not reply.calls:
            notes.append(self._prompts.feedback("no_call"))
        if (
            state.turns_left <= WARN_AT_TURNS
            or state.calls_left() <= WARN_AT_CALLS
            or state.seconds_left <= WARN_AT_TIME_SHARE * self._budget.episode_timeout_s
        ):
            notes.append(self._budget_note())
        if notes:
            self._journal.record(FeedbackSent(turn=state.turn, text="\n\n".join(notes)))

    def _restart(self) -> None:
        """Start the conversation again from the prompts and the latest kernel."""
        latest = next((each for each in reversed(self._state.answers) if each.solution), None)
        text = f"{self._prompts.feedback('restart', latest=latest)}\n\n{self._budget_note()}"
        self._journal.record(FeedbackSent(turn=self._state.turn, text=text, restart=True))

    def _budget_note(self) -> str:
        state = self._state
        seconds = max(0, int(state.seconds_left))
        return self._prompts.feedback(
            "budget", turns=state.turns_left, calls=state.calls_left(), seconds=seconds
        )

    async def _end(self, ending: Ending, message: str, own: Graded | None = None) -> EpisodeEnded:
        """End with the model's own submission if that passed, and else with a fallback."""
        is_settled = own and (own.result.verdict == "correct" or ending != "submitted")
        if self._state.started.fallback and not is_settled:
            best = await self._calls.grade_fallback(failed=own.solution if own else None)
            if best and best.result.verdict != "correct":
                return self._record("machine_error", best.result.message)
            if best:
                why = f"The submission's verdict was {own.result.verdict}." if own else message
                message = f"{why} The best kernel that had passed a check was graded instead."
                return self._record(ending, message, best, fallback=True)
        return self._record(ending, message, own)

    def _record(
        self, ending: Ending, message: str, graded: Graded | None = None, fallback: bool = False
    ) -> EpisodeEnded:
        used = totals(self._state.replies)
        ended = EpisodeEnded(
            ending=ending,
            message=message,
            result=graded.result if graded else None,
            solution=graded.solution if graded else None,
            fallback=fallback,
            tokens=used.tokens,
            cost_usd=used.cost_usd,
        )
        self._journal.record(ended)
        return ended

    def _record_if_possible(self, ending: Ending, message: str) -> None:
        """The disk may be what failed. A log with no ending resumes just as well."""
        if not self._state.ended:
            with suppress(MachineError):
                self._record(ending, message)


def ending_of(result: Result) -> Ending:
    if failure := blameless_failure(result):
        return "problem_error" if failure.verdict == "problem_error" else "machine_error"
    return "submitted"
