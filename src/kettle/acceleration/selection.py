"""Confirmed kernels go into the model one by one, and stay only if it is right and faster."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from kettle import standalone
from kettle.acceleration.comparing import Comparison
from kettle.acceleration.folder import Folder
from kettle.acceleration.record import Agreement, Replaced, Speed, VerifiedVariant
from kettle.acceleration.runtime import applying
from kettle.acceleration.sites import Site
from kettle.acceleration.survey import Findings
from kettle.acceleration.tables import gain
from kettle.acceleration.timing import Change, gpu_saving_us, race
from kettle.acceleration.usage import Usage
from kettle.common import units
from kettle.common.errors import KettleError
from kettle.executor.base import Progress

# About what a call of one of kettle's kernels costs the host beyond the few operators it replaces.
_HOST_US = 30
_SHORT_RACE_S = 5


@dataclass(frozen=True)
class Candidate:
    site: Site
    author: str
    variants: list[VerifiedVariant]
    is_ours: bool


class Selection:
    def __init__(
        self, usage: Usage, findings: Findings, folder: Folder, progress: Progress, *, timing: bool
    ) -> None:
        self.kept: dict[Site, Replaced] = {}
        self.reasons: dict[Site, str] = {}  # why the others are not
        self.agreement: Agreement | None = None  # with all that is kept
        self._usage, self._findings = usage, findings
        self._progress, self._timing = progress, timing
        self._kernels = applying.Kernels(folder.drafts, standalone)
        self._current = self._prepared([])

    def consider(self, candidates: Sequence[Candidate]) -> None:
        if not candidates:
            return
        sites = [*self.kept, *(each.site for each in candidates)]
        comparison = Comparison(self._usage, self._findings, sites)
        for candidate in candidates:
            site = candidate.site
            self._progress(f"Trying the model with a kernel for {site.name}")
            try:
                reason = self._why_not(candidate, comparison)
            except KettleError:
                raise
            except Exception as error:  # noqa: BLE001 (a kernel, or a build of it, may raise anything)
                reason = f"its kernel failed in the model. {type(error).__name__}: {error}"[:1000]
            if reason:
                self.reasons[site] = reason
            self._progress(
                f"Left {site.name}: {reason}"
                if reason
                else f"Kept it: {gain(self.kept[site].speed)}"
            )

    def overall(self) -> Speed | None:
        """The gains were picked for being large, so the whole is timed anew."""
        if not (self.kept and self._timing):
            return None
        self._progress("Timing the whole model")
        return race(self._usage, _installing(self._prepared([])), _installing(self._current))

    def _why_not(self, candidate: Candidate, comparison: Comparison) -> str | None:
        site = candidate.site
        new = Replaced(
            name=site.name,
            author=candidate.author,
            form=site.form,
            owner=site.owner.__qualname__,
            owner_digest=applying.forward_digest(site.owner),
            spot=site.spot,
            written=site.written,
            variants=tuple(candidate.variants),
            share=next((row.share for row in self._findings.survey if row.site is site), None),
        )
        with_it = self._prepared([*self.kept.values(), new])
        agreement = comparison.check(_installing(with_it)())
        calls = {name: counts.kernel for name, counts in with_it.counts.items()}
        if not calls.get(site.name):
            reasons = with_it.counts[site.name].reasons if site.name in calls else ()
            return f"no call reached its kernel: {next(iter(reasons), 'another kernel took them')}"
        if not agreement.holds:
            error = (
                "by more than rounding"
                if agreement.error is None
                else f"by {units.error(agreement.error)}"
            )
            allowed = units.error(agreement.tolerance)
            return f"its kernel changed {agreement.worst} {error}, where {allowed} is allowed"
        speed = None
        if self._timing:
            more_calls = sum(calls.values()) - sum(each.calls for each in self.kept.values())
            speed = self._speed(candidate, with_it, more_calls)
            if not speed.helps:
                return f"its kernel is correct, but the model was no faster with it: {gain(speed)}"
        self.kept[site] = new.model_copy(update={"speed": speed})
        self.kept = {s: r.model_copy(update={"calls": calls[s.name]}) for s, r in self.kept.items()}
        self._current, self.agreement = with_it, agreement
        return None

    def _prepared(self, replaced: Sequence[Replaced]) -> applying.Applied:
        stored = [each.model_dump(mode="json") for each in replaced]
        return applying.prepare(self._usage.model, stored, self._kernels, quiet=True)

    def _speed(self, candidate: Candidate, with_it: applying.Applied, more_calls: int) -> Speed:
        """The wall clock cannot tell a gain of 2 % on a GPU, and a model has several of those."""
        sides = self._usage, _installing(self._current), _installing(with_it)
        if candidate.is_ours and self._usage.device.type == "cuda":
            saving_us = gpu_saving_us(*sides)
            if saving_us > _HOST_US * more_calls:
                return race(*sides, _SHORT_RACE_S).model_copy(update={"gpu_saving_us": saving_us})
        return race(*sides)


def _installing(applied: applying.Applied) -> Change:
    @contextmanager
    def installed() -> Iterator[None]:
        applied.install()
        yield

    return installed
