"""An executor that reads its verdict off the source, for tests that are not about judging."""

from pathlib import Path

from kettle.records.job_record import Failure
from kettle.records.result import Result, failed_outcome
from kettle.runs.folder import RunFolder

((_, STORED),) = RunFolder(Path(__file__).parents[1] / "fixtures" / "run_v1").episodes()
EAGER_US = 777.0
WRONG_ANSWER = Result(verdict="incorrect", reason="wrong_output", message="It is off by one.")


def kernel(*times_us):
    """It takes each of these times in turn, and then keeps to the last. 0 is a wrong answer."""
    return f"TIMES_US = {' '.join(map(str, times_us))}\n"


class PaperJudge:
    def __init__(self, floor_us=1):
        self.jobs, self.others, self._floor_us = [], [], floor_us

    async def machine(self):
        return STORED.started.machine

    async def submit(self, job, progress=None):
        if job.task != "evaluate":
            self.others.append(job.task)
            failure = Failure(verdict="harness_error", reason="no_gpu", message="It only grades.")
            return failed_outcome(job.task, failure)
        times_us = job.solution.partition("\n")[0].split()[2:]
        earlier = sum(each.solution == job.solution for each in self.jobs)
        self.jobs.append(job)
        if not (time_us := float(times_us[min(earlier, len(times_us) - 1)])):
            return WRONG_ANSWER
        timing = self._timing(time_us, job.start) if job.settings.timing else None
        return STORED.result.model_copy(update={"timing": timing})

    def _timing(self, time_us, start):
        def against(other_us):
            speedup = other_us / time_us
            return {"speedup": speedup, "speedup_ci": (0.99 * speedup, 1.01 * speedup)}

        def times(median_us):
            return stored.solution.model_copy(update={"median_us": median_us})

        stored, start_us = STORED.result.timing, start and float(start.split("\n")[0].split()[-1])
        return type(stored)(
            method=stored.method,
            **against(EAGER_US),
            sol=self._floor_us / time_us,
            solution=times(time_us),
            reference=times(EAGER_US),
            start={"times": times(start_us), **against(start_us)} if start else None,
        )
