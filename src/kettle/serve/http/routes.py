"""The HTTP service's routes."""

import asyncio
import contextlib
import re
from collections.abc import Sequence
from itertools import islice

from pydantic import ValidationError
from pydantic_core import from_json
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route, Router

from kettle.common.errors import MachineError, UsageError
from kettle.executor.grader import Grader
from kettle.executor.pool import Pool
from kettle.problems import hub
from kettle.problems.arguments import problem_from
from kettle.problems.catalog import builtin_problems
from kettle.problems.files import declared_files
from kettle.records.base import R, Record, explain
from kettle.records.job import Job, Problem, Settings
from kettle.records.result import Result
from kettle.serve.http import api

_BODY_TIMEOUT_S = 60
_HEALTH_TIMEOUT_S = 5
_RETRY_LATER = {"Retry-After": "5"}
# Each JSON value comes with a string, a comma or a bracket. A full evaluation has 65 of these.
_JSON_PART = re.compile(rb'"(?:[^"\\]++|\\.|(?!))*+"?|[,\[{]', re.DOTALL)
_PARTS_PER_EVALUATION, _SPARE_PARTS = 100, 4096


class Routes:
    """Its `router` leaves its refusals to `guarded`."""

    def __init__(self, pool: Pool, settings: Settings, max_pending: int, needs_token: bool):
        self.stopping = asyncio.Event()
        self._pool, self._settings, self._max_pending = pool, settings, max_pending
        self._pending = 0
        self._builtin = {problem.name: problem for problem in builtin_problems()}
        self._description = api.describe_api(needs_token)
        self._arriving_bytes = 0
        routes = [
            Route(api.EVALUATE, self._evaluate, methods=["POST"]),
            Route(api.BATCH, self._batch, methods=["POST"]),
            Route(api.HEALTH, self._health),
            Route(api.OPENAPI, self._openapi),
        ]
        self.router = Router(routes, redirect_slashes=False)

    async def _evaluate(self, request: Request) -> Response:
        (result,) = await self._grade(
            request, [_parse(await self._receive(request), api.EvaluationRequest, 1)]
        )
        return _answer(result)

    async def _batch(self, request: Request) -> Response:
        batch = _parse(await self._receive(request), api.Batch, self._max_pending)
        return _answer(api.Results(results=await self._grade(request, batch.evaluations)))

    async def _health(self, _: Request) -> Response:
        try:
            devices = await asyncio.wait_for(self._pool.capacity(), _HEALTH_TIMEOUT_S)
        except TimeoutError:
            raise MachineError("No device is ready.") from None
        return _answer(
            api.Health(devices=devices, pending=self._pending, max_pending=self._max_pending)
        )

    async def _openapi(self, _: Request) -> Response:
        return JSONResponse(self._description)

    async def _grade(
        self, request: Request, asked: Sequence[api.EvaluationRequest]
    ) -> list[Result]:
        """A batch gets all its places or none, and keeps them while its client is there."""
        jobs = [self._job(evaluation) for evaluation in asked]
        if self._pending + len(jobs) > self._max_pending:
            message = f"{self._pending} of the queue's {self._max_pending} places are taken."
            raise HTTPException(429, message, _RETRY_LATER)
        self._pending += len(jobs)
        work = asyncio.create_task(self._run(jobs))
        gone = asyncio.ensure_future(request.receive())  # only a disconnect follows the body
        stopping = asyncio.create_task(self.stopping.wait())
        try:
            await asyncio.wait([work, gone, stopping], return_when=asyncio.FIRST_COMPLETED)
            if work.done():
                return work.result()
            if gone.done():
                raise ClientDisconnect
            raise MachineError("The server is stopping. Send this again.")
        finally:
            self._pending -= len(jobs)
            for task in (work, gone, stopping):
                task.cancel()

    async def _run(self, jobs: Sequence[Job]) -> list[Result]:
        return await Grader(await self._pool.pinned()).grade_many(jobs)

    def _job(self, asked: api.EvaluationRequest) -> Job:
        limits = self._settings.limits
        for name, text in (("problem", asked.problem), ("solution", asked.solution)):
            if len(text.encode()) > limits.source_bytes:
                raise HTTPException(413, f"A {name} is at most {limits.source_bytes:,} bytes.")
        if asked.timeout_s is not None:
            if asked.timeout_s > limits.run_s:
                raise HTTPException(400, f"timeout_s is at most {limits.run_s:g} on this server.")
            limits = limits.model_copy(update={"run_s": asked.timeout_s})
        chosen = asked.model_dump(include=set(api.CHOICES), exclude_none=True)
        return Job(
            task="evaluate",
            problem=self._problem(asked.problem),
            solution=asked.solution,
            settings=self._settings.model_copy(update={**chosen, "limits": limits}),
        )

    def _problem(self, text: str) -> Problem:
        """Never a path: the server's files are not the client's."""
        if "\n" in text:
            try:
                problem = problem_from(text)
            except UsageError as error:
                raise HTTPException(400, str(error)) from error
            if private := sorted(set(hub.models_of(problem)) - hub.PUBLIC_MODELS):
                raise HTTPException(400, f"Loading {private[0]} would read the server's files.")
            if declared_files(problem.source):  # a hash is no secret: reports and prompts show it
                raise HTTPException(400, "A problem with FILES would read the server's files.")
            return problem
        if text not in self._builtin:
            message = f"{text[:80]!r} is neither a problem's text nor a name in `kettle problems`."
            raise HTTPException(400, message)
        return self._builtin[text]

    async def _receive(self, request: Request) -> bytes:
        # A page can send a form or plain text anywhere, but JSON only with the server's consent.
        media_type = request.headers.get("content-type", "").partition(";")[0]
        if media_type.strip().lower() != "application/json":
            raise HTTPException(415, "Send the body with `Content-Type: application/json`.")
        body = bytearray()
        too_large = HTTPException(413, f"A request is at most {api.BODY_BYTES:,} bytes.")
        if int(request.headers.get("content-length", 0)) > api.BODY_BYTES:
            raise too_large
        try:
            async with asyncio.timeout(_BODY_TIMEOUT_S):
                async for chunk in request.stream():
                    body += chunk
                    self._arriving_bytes += len(chunk)
                    if len(body) > api.BODY_BYTES:
                        raise too_large
                    if self._arriving_bytes > api.UPLOAD_BYTES:
                        raise HTTPException(429, "Too many uploads are under way.", _RETRY_LATER)
            return bytes(body)
        except TimeoutError:
            raise HTTPException(408, f"The body did not arrive in {_BODY_TIMEOUT_S} s.") from None
        finally:
            self._arriving_bytes -= len(body)
            body.clear()  # a refusal's traceback would hold it while the client goes on sending


def _parse(body: bytes, record: type[R], most_evaluations: int) -> R:
    body = body.removeprefix(b"\xef\xbb\xbf")
    # A value of three bytes can take a thousand times that to parse and to find fault with.
    most_parts = _SPARE_PARTS + _PARTS_PER_EVALUATION * most_evaluations
    too_many = next(islice(_JSON_PART.finditer(body), most_parts, None), None)
    if record is api.Batch and (too_many or _batch_size(body) > most_evaluations):
        raise HTTPException(413, f"A batch holds at most {most_evaluations} evaluations.")
    if too_many:
        raise HTTPException(413, "The body holds far more values than an evaluation has.")
    try:
        return record.model_validate_json(body)
    except ValidationError as error:
        raise HTTPException(400, f"Bad request: {explain(error)}.") from None


def _batch_size(body: bytes) -> int:
    with contextlib.suppress(ValueError):  # validation names the fault
        match from_json(body):
            case {"evaluations": list(entries)}:
                return len(entries)
    return 0


def _answer(record: Record) -> Response:
    return Response(record.model_dump_json(), media_type="application/json")
