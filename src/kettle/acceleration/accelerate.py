"""The whole job: survey, kettle's own kernels, a language model's, and the folder."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch

from kettle.acceleration import searching
from kettle.acceleration.confirming import Claim, claim_of, confirm
from kettle.acceleration.folder import Folder
from kettle.acceleration.matching import Match, find_match
from kettle.acceleration.problems import Subject
from kettle.acceleration.record import Accelerated, Left
from kettle.acceleration.selection import Candidate, Selection
from kettle.acceleration.sites import Site
from kettle.acceleration.survey import Hotspot, survey
from kettle.acceleration.survey.heads import find_heads
from kettle.acceleration.tables import as_text, conclusions, folder_tables, gain
from kettle.acceleration.usage import Usage
from kettle.common.errors import KettleError, UsageError
from kettle.common.event_loop import wait_for
from kettle.executor.base import Executor, Progress

_LEAST_LISTED_SHARE = 0.01


@dataclass(frozen=True)
class Acceleration:
    """What `accelerate` did. It prints as tables."""

    folder: Path
    report: Path
    record: Accelerated = field(repr=False)

    @property
    def replaced(self) -> list[str]:
        return [each.name for each in self.record.replaced]

    @property
    def left(self) -> dict[str, str]:
        """Why each other module or function stays as it was."""
        return {each.name: each.reason for each in self.record.left}

    @property
    def speedup(self) -> float | None:
        return self.record.speed.speedup if self.record.speed else None

    def __repr__(self) -> str:
        return as_text(*folder_tables(self.record), closing=conclusions(self.record))


@dataclass
class Accelerator:
    usage: Usage
    folder: Folder
    executor: Executor
    readable: Sequence[Path]
    progress: Progress
    llm: searching.Llm | None = None
    timing: bool = True

    def run(self) -> Acceleration:
        with self.folder.held():
            findings = survey(self.usage, self.executor, self.progress)
            sites = [*find_heads(self.usage, findings.classes), *(r.site for r in findings.survey)]
            self._chosen = Selection(
                self.usage, findings, self.folder, self.progress, timing=self.timing
            )
            self._try_own_kernels(sites)
            rows = {row.site: row for row in findings.survey}
            try:
                if self.llm:
                    self._search(
                        self.llm, searching.worth_a_search(rows.values(), self._chosen.kept)
                    )
            except KettleError:  # a provider's fault must not cost what is already there
                self.folder.publish(self._record(sites, rows))
                self.progress(
                    f"The search has stopped. kettle's own kernels are in {self.folder.path}"
                )
                raise
            self.folder.publish(record := self._record(sites, rows))
        return Acceleration(self.folder.path, self.folder.page, record)

    def _try_own_kernels(self, sites: Sequence[Site]) -> None:
        """A site inside another is tried only if that one is not kept."""
        self.progress("Looking for what kettle's kernels compute")
        waiting = {site: matches for site in sites if (matches := self._matches(site))}
        while waiting:
            others = [*self._chosen.kept, *waiting]
            uncovered = [site for site in waiting if not _cover_of(site, others)]
            if not uncovered:
                break
            claims: dict[Site, list[Claim]] = {}
            authors: dict[Site, str] = {}
            for site in uncovered:
                matches = waiting.pop(site)
                try:
                    claims[site] = [claim_of(*each, self.folder, self.readable) for each in matches]
                except UsageError as reason:
                    self._chosen.reasons[site] = f"it cannot be made a problem. {reason}"
                authors[site] = f"kettle's {matches[0][0].proposal.problem}"
            self._consider(claims, authors)

    def _matches(self, site: Site) -> list[tuple[Match, str]]:
        found = [find_match(Subject(site, variant)) for variant in site.variants.values()]
        solved = [(match, match.solution(self.usage.device.type)) for match in found if match]
        if solved and not solved[0][1]:
            self._chosen.reasons[site] = f"kettle's {solved[0][0].proposal.problem} needs a GPU"
        return [(match, solution) for match, solution in solved if solution]

    def _search(self, llm: searching.Llm, sites: Sequence[Site]) -> None:
        found = searching.search(
            llm, sites, self.folder, self.executor, self.readable, self.progress
        )
        self._chosen.reasons |= {site: why for site, why in found.items() if isinstance(why, str)}
        claims = {site: [claim] for site, claim in found.items() if isinstance(claim, Claim)}
        self._consider(claims, dict.fromkeys(claims, llm.plan.model.spec))

    def _consider(self, claims: dict[Site, list[Claim]], authors: dict[Site, str]) -> None:
        if self.usage.device.type == "cuda":
            torch.cuda.empty_cache()  # the judges need the room
        every = [claim for each in claims.values() for claim in each]
        verdicts = iter(confirm(every, self.folder, self.executor, self.progress))
        candidates = []
        for site, each in claims.items():
            outcomes = [next(verdicts) for _ in each]
            if variants := [outcome for outcome in outcomes if not isinstance(outcome, str)]:
                candidates.append(Candidate(site, authors[site], variants, each[0].is_ours))
            else:
                self._chosen.reasons[site] = str(outcomes[0])
                self.progress(f"Left {site.name}: {outcomes[0]}")
        self._chosen.consider(candidates)

    def _record(self, sites: Sequence[Site], rows: dict[Site, Hotspot]) -> Accelerated:
        kept, reasons = self._chosen.kept, self._chosen.reasons
        if (speed := self._chosen.overall()) and not speed.is_faster:
            why = f"with all kernels together, the model was no faster: {gain(speed)}"
            kept, reasons, speed = {}, reasons | dict.fromkeys(kept, why), None
        left = [
            Left(
                name=site.name,
                share=row and row.share,
                reason=reasons.get(site) or self._why_left(site, row, kept),
            )
            for site in sites
            if site not in kept
            if (row := rows.get(site)) is None
            or site in reasons
            or row.share >= _LEAST_LISTED_SHARE
        ]
        machine = wait_for(self.executor.machine())
        return Accelerated(
            model=type(self.usage.model).__name__,
            device=machine.device,
            versions=machine.versions,
            replaced=tuple(kept.values()),
            left=tuple(left),
            speed=speed,
            agreement=self._chosen.agreement if kept else None,
        )

    def _why_left(self, site: Site, row: Hotspot | None, kept: Collection[Site]) -> str:
        if cover := _cover_of(site, kept):
            return f"it is part of {cover.name}"
        if any(site in each.inside for each in kept):
            return "parts of it are replaced"
        if left_out := (row or site).left_out:
            return left_out
        if site.is_one_operator and site.multiplies_matrices:
            return "it is one call of PyTorch's matrix or attention library"
        if row and row.most_gain < searching.LEAST_GAIN:
            return f"kettle has no kernel for it, and one could gain {row.most_gain:.3f}× at most"
        return "kettle has no kernel for what it computes" + "; try `llm`" * (not self.llm)


def _cover_of(site: Site, others: Collection[Site]) -> Site | None:
    """One whose kernel would leave this one no calls."""
    for other in others:
        is_loss = site.form != "head" and not site.multiplies_matrices
        takes_its_loss = is_loss and other.form == "head" and other.classes & site.classes
        if takes_its_loss or site.inside[other] >= site.calls:
            return other
    return None
