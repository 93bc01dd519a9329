"""The one episode: run a reply's calls, and go on until the model submits or runs out.

The model loop, MCP, the RL environment and regrades all use it. What comes next is chosen from the
log, so it can start after any event.
"""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from kettle.agent.calls import ToolRunner
from kettle.agent.code_block import find_solution
from kettle.agent.context import trim_after_overflow, trim_if_due
from kettle.agent.finalists import grade_finalists
from kettle.agent.model import Halted, OutOfReplies, ProviderFault
from kettle.agent.prompts import Prompts
from kettle.agent.retries import PROVIDERS_TIME_SHARE, OutOfTime, RetryingClient
from kettle.common.errors import KettleError, MachineError, UsageError, spell
from kettle.executor.base import Progress
from kettle.executor.grader import Grader
from kettle.problems.formats.table import FORMATS
from kettle.records.events import (
    SUBMIT,
    Best,
    Ending,
    EpisodeEnded,
    EpisodeResumed,
    FeedbackSent,
    ModelReplied,
    Reply,
    ToolCall,
    ToolFinished,
)
from kettle.records.reasons import Party, is_machine_fault, party_of
from kettle.records.result import Result
from kettle.runs.candidate import Candidate, ranked
from kettle.runs.episode_log import EpisodeLog

MAX_IDLE_TURNS = 3  # replies in a row with no call
WARN_AT_TURNS = 2
WARN_AT_CALLS = 2
WARN_AT_TIME_SHARE = 0.2
# For faults that no model could mend.
FAULT_ENDINGS: dict[Party | None, Ending] = {"machine": "machine_error", "problem": "problem_error"}


class Episode:
    def __init__(
        self,
        log: EpisodeLog,
        grader: Grader,
        prompts: Prompts | None = None,
        progress: Progress | None = None,
        *,
        is_open_ended: bool = False,  # its agent steers itself: no budget, and many submissions
    ) -> None:
        self.log, self._budget, self._is_open_ended = log, log.started.budget, is_open_ended
        self._prompts = prompts or Prompts()
        self.tools = ToolRunner(grader, log, self._prompts, progress)

    async def step(
        self, action: Reply | ToolCall, seconds: float = 0, cost_usd: float | None = None
    ) -> None:
        """Log the model's turn, which took it `seconds`, and do all that the turn calls for."""
        log, reply = self.log, action if isinstance(action, Reply) else Reply(calls=(action,))
        if log.ended:
            log.record(EpisodeResumed())
        log.record(ModelReplied(turn=log.turn + 1, seconds=seconds, reply=reply, cost_usd=cost_usd))
        if not self._is_open_ended:
            with self._logging_what_stops_it():
                await self._finish_turn()
            return
        for call in reply.calls:
            await self.tools.answer(call, has_budget=False)
        # Its agent may be killed at any moment, so the log ends with the best submission so far.
        self.end_with_best_submission()

    def end(
        self,
        ending: Ending,
        message: str | None,  # None: the result's
        result: Result | None = None,
        solution: str | None = None,
        fallback: bool = False,
        finalists: list[Candidate] | None = None,  # None: no kernel was graded again
    ) -> None:
        """An episode that has ended stays as it is."""
        if not self.log.ended:
            own = [Candidate(self.log.started, solution, result)] if result and solution else []
            used = self.log.totals
            self.log.record(
                EpisodeEnded(
                    ending=ending,
                    message=message or (result.message if result else ""),
                    result=result,
                    solution=solution,
                    fallback=fallback,
                    best=self._best(own, finalists),
                    tokens=used.tokens,
                    cost_usd=used.cost_usd,
                )
            )

    async def play(self, client: RetryingClient) -> None:
        """Take a model's turns to the end. A fault that would end every episode is then raised."""
        with self._logging_what_stops_it():
            await self._finish_turn()  # of a log that goes on
            while not self.log.ended:
                await self._ask(client)

    async def regrade(self, old: EpisodeEnded) -> None:
        """End as another episode did, but with its kernel graded here."""
        with self._logging_what_stops_it():
            if old.solution is None:  # an old result would name the old device
                self.end(old.ending, old.message)
                return
            result = (await self.tools.grade(old.solution)).result
            ending = ending_of(result)
            ending = old.ending if old.fallback and ending == "submitted" else ending
            self.end(ending, None, result, old.solution, old.fallback)

    def end_with_best_submission(self) -> None:
        """If there is one."""
        if best := self.best_submission():
            self.end(ending_of(best.result), None, best.result, best.solution or None)

    def best_submission(self) -> Candidate | None:
        """Of equals, the latest."""
        return next(iter(ranked([*self.log.candidates(SUBMIT)][::-1])), None)

    def _best(self, own: list[Candidate], finalists: list[Candidate] | None) -> Best | None:
        others = finalists
        if others is None:
            final = {each.solution for each in own if not is_machine_fault(each.result)}
            others = [each for each in self.log.passing() if each.solution not in final]
        if not (correct := [each for each in ranked([*own, *others]) if each.is_correct]):
            return None
        best = correct[0]
        confirmed = finalists is not None or (best in own and not self._is_open_ended)
        return Best(solution=best.solution, result=best.result, confirmed=confirmed)

    @contextmanager
    def _logging_what_stops_it(self) -> Iterator[None]:
        # The disk may be what failed. A log with no ending resumes just as well.
        try:
            yield
        except KettleError as error:
            with suppress(MachineError):
                self.end("machine_error", str(error))
            raise
        except (asyncio.CancelledError, KeyboardInterrupt):
            with suppress(MachineError):
                self.end("interrupted", "The episode was interrupted.")
            raise

    async def _finish_turn(self) -> None:
        log = self.log
        if not log.replies:
            return
        reply = log.replies[-1].reply
        if reply.stop == "refused":
            await self._end_or_fall_back("gave_up", "The model, or the provider's filter, refused.")
        elif not log.started.tools:
            await self._grade_code_block(reply)
        elif log.answers:
            await self._conclude(log.answers[-1])
        while log.pending and not log.ended:
            await self._conclude(await self.tools.answer(log.pending[0], has_budget=True))
        if not log.ended and (spent := self._spent(reply)):
            await self._end_or_fall_back(*spent)
        if not log.ended and not isinstance(log.messages[-1], FeedbackSent):
            self._give_feedback(reply)

    async def _ask(self, client: RetryingClient) -> None:
        """Take the next step, or log the trim or restart that it needs first, or the ending."""
        log = self.log
        self.tools.report(f"turn {log.turn + 1}: waiting for the model")
        try:
            self._check_tokens_are_counted()
            trim_if_due(log)
            turn = await client.ask(log)
        except Halted as halt:
            self.end("interrupted", str(halt))
        except OutOfReplies:
            await self._end_or_fall_back("gave_up", "The recording ends without a submission.")
        except OutOfTime:
            await self._end_or_fall_back(*self._out_of_time())
        except ProviderFault as fault:
            if fault.kind == "context_full" and not log.replies:  # the model has had no chance
                advice = (
                    f"The task alone does not fit. Give the model a longer context, lower "
                    f"{spell('max_output_tokens')}, or leave out {log.started.problem.name}."
                )
                fault = ProviderFault("setup", f"{fault} {advice}")
            if fault.kind == "setup":
                self.end("provider_error", str(fault))
                raise UsageError(str(fault)) from None
            if fault.kind != "context_full":
                await self._end_or_fall_back("provider_error", str(fault))
            elif not any(isinstance(e, ModelReplied) for e in log.messages[log.restarted_at :]):
                await self._end_or_fall_back("out_of_context", str(fault))
            else:
                if not trim_after_overflow(log):
                    self._restart()
                await self._finish_turn()  # the refusal may have taken the last of its time
        else:
            await self.step(*turn)

    def _check_tokens_are_counted(self) -> None:
        sent = [each.reply for each in self.log.replies if each.reply.provider_items]
        is_capped = self._budget.max_tokens or self._budget.max_cost_usd
        if is_capped and sent and not any(reply.usage for reply in sent):
            message = "The server counts no tokens, so a cap on tokens or cost cannot be kept."
            raise ProviderFault("setup", message)

    async def _grade_code_block(self, reply: Reply) -> None:
        name = FORMATS[self.log.started.problem.format].entry_name
        if (solution := find_solution(reply.text, name)) is None:
            why = "was cut off before any" if reply.stop == "cut_off" else "holds no"
            self.end("gave_up", f"The reply {why} code block.")
        else:
            result = (await self.tools.grade(solution)).result
            self.end(ending_of(result), None, result, solution)

    async def _conclude(self, answer: ToolFinished) -> None:
        """End the episode on a submission, or on a fault that no model could mend."""
        result = answer.outcome if isinstance(answer.outcome, Result) else None
        failure = answer.outcome.failure if answer.outcome else None
        if answer.name == SUBMIT and result and answer.solution is not None:
            await self._end_or_fall_back(ending_of(result), None, result, answer.solution)
        elif failure and party_of(failure) in FAULT_ENDINGS:
            result = result or Result(**failure.model_dump())
            self.end(ending_of(result), None, result)

    def _spent(self, reply: Reply) -> tuple[Ending, str] | None:
        log, budget = self.log, self._budget
        could_only_submit = log.calls_left(before_turn=log.turn) == 0
        if could_only_submit and reply.calls and all(call.name != SUBMIT for call in reply.calls):
            return "out_of_tool_calls", "No calls were left, and it did not submit."
        latest = [each.reply for each in log.replies[-MAX_IDLE_TURNS:]]
        if sum(not each.calls and each.stop == "done" for each in latest) == MAX_IDLE_TURNS:
            return "gave_up", f"{MAX_IDLE_TURNS} replies in a row called no tool."
        if log.turn >= budget.max_turns:
            return "out_of_turns", "The last turn passed with nothing submitted."
        if not log.turns_of_tokens:
            return "out_of_tokens", f"Nothing was submitted in {budget.max_tokens:,} tokens."
        if not log.turns_of_money:
            return "out_of_money", f"Nothing was submitted for ${budget.max_cost_usd:g}."
        return self._out_of_time() if log.seconds_left <= 0 else None

    def _out_of_time(self) -> tuple[Ending, str]:
        limit_s, lost_s = self._budget.episode_timeout_s, self.log.lost_s
        if lost_s > PROVIDERS_TIME_SHARE * limit_s:
            message = f"The provider's faults took {lost_s:.1f} s of the episode's {limit_s:g} s."
            return "provider_error", message
        return "out_of_time", f"Nothing was submitted in {limit_s:g} s."

    def _give_feedback(self, reply: Reply) -> None:
        log = self.log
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
            log.turns_left <= WARN_AT_TURNS
            or log.calls_left() <= WARN_AT_CALLS
            or log.seconds_left <= WARN_AT_TIME_SHARE * self._budget.episode_timeout_s
        ):
            notes.append(self._budget_note())
        if notes:
            self.log.record(FeedbackSent(turn=log.turn, text="\n\n".join(notes)))

    def _restart(self) -> None:
        """Start the conversation again from the prompts and the latest kernel."""
        latest = next((each for each in reversed(self.log.answers) if each.solution), None)
        text = f"{self._prompts.feedback('restart', latest=latest)}\n\n{self._budget_note()}"
        self.log.record(FeedbackSent(turn=self.log.turn, text=text, restart=True))

    def _budget_note(self) -> str:
        log = self.log
        seconds = max(0, int(log.seconds_left))
        return self._prompts.feedback(
            "budget", turns=log.turns_left, calls=log.calls_left(), seconds=seconds
        )

    async def _end_or_fall_back(
        self, ending: Ending, why: str | None, own: Result | None = None, source: str | None = None
    ) -> None:
        """End with the model's own submission if that passed, and else with a fallback."""
        started = self.log.started
        if not started.fallback or (own and ending != "submitted"):
            self.end(ending, why, own, source)
            return
        passed = Candidate(started, source, own) if source and own and not own.failure else None
        graded = await grade_finalists(self.tools, passed)
        fault = graded[-1].result if graded and is_machine_fault(graded[-1].result) else None
        best = next((each for each in ranked(graded) if each.is_correct), None)
        if fault and not passed:
            self.end("machine_error", fault.message)
        elif passed or not best:
            self.end(ending, why, own, source, finalists=None if fault else graded)
        else:
            why = f"The submission's verdict was {own.verdict}." if own else why
            message = f"{why} The best kernel that had passed a check was graded instead."
            self.end(ending, message, best.result, best.solution, fallback=True, finalists=graded)


def ending_of(result: Result) -> Ending:
    return FAULT_ENDINGS.get(party_of(result.failure), "submitted")
