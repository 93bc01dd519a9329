"""How a step ends an evaluation."""

from kettle.records.job_record import FailedVerdict, Failure


class JobFailed(Exception):
    def __init__(self, verdict: FailedVerdict, reason: str, message: str) -> None:
        super().__init__(message)
        self.failure = Failure(verdict=verdict, reason=reason, message=message)
