"""Injects small faults into correct kernels, and counts how many kettle catches.

The kernels and their problems are in fault_injection/kernels. A seed picks the faults among all
matches of the rules in fault_injection/mutations.py. fault_injection/oracle.py states and decides,
without the judge, whether a fault changes the result: it crashes, or on one of 15 kinds of input it
differs from the correct kernel by more than fp32 reordering does. Evaluations are untimed, so the
checks of timed calls are no help. `problem_error` and `harness_error` do not count as caught.

The faults of a whole call, such as a cache that is never written, are not seeded. They are written
out in fault_injection/calls, and each changes the result by design.

With --backward, the kernels are those in fault_injection/backward, and the calls have gradients.
"""

import asyncio
import sys
from dataclasses import dataclass

import torch
from common import command_line, evaluate, outcome_of, run_until
from fault_injection.backward_family import make_backward_families
from fault_injection.family import Family, make_families
from fault_injection.mutations import RULES, Fault
from fault_injection.oracle import Finding, examine
from fault_injection.written import CLASSES, Written, written_calls

from kettle.executor.local import LocalExecutor
from kettle.records.job import Limits
from kettle.records.job_record import BLAMELESS
from kettle.records.result import Result

FAULTS = {"cpu": 180, "cuda": 44}


@dataclass(frozen=True)
class Row:
    fault: Fault
    finding: Finding
    result: Result

    @property
    def caught(self) -> bool:
        return self.result.verdict not in ("correct", *BLAMELESS)

    @property
    def caught_by_classic(self) -> bool:
        return self.result.verdict not in BLAMELESS and not self.result.classic_pass

    def __str__(self) -> str:
        verdicts = f"{outcome_of(self.result)}, classic_pass {self.result.classic_pass}"
        return f"{self.fault}\n    oracle: {self.finding.evidence}; kettle: {verdicts}"


async def grade(
    executor: LocalExecutor, family: Family, findings: list[Finding], seed: int, rows: list[Row]
) -> None:
    async def run(variant: int) -> Result:
        settings = {"timing": False, "seed": seed * 1000 + variant, "limits": Limits(run_s=15)}
        source = family.solution(variant)
        return await evaluate(
            executor, family.problem, source, backward=family.backward, **settings
        )

    async def add_row(variant: int) -> None:
        rows.append(Row(family.faults[variant - 1], findings[variant], await run(variant)))
        print(rows[-1])

    result = await run(0)
    print(f"{family.problem.name} unchanged: {outcome_of(result)}; oracle: {findings[0].evidence}")
    if result.verdict != "correct" or findings[0].changed:
        print(f"    Its faults are left out. {result.message}")
        return
    await asyncio.gather(*map(add_row, family.variants[1:]))


async def grade_written(
    executor: LocalExecutor, call: Written, device: str, seed: int, rows: list[Row]
) -> None:
    async def run(fault: Fault | None) -> Result:
        settings = {"timing": False, "seed": seed, "precision": call.precision}
        source = call.solution(device, fault)
        return await evaluate(executor, call.problem, source, backward=call.backward, **settings)

    result = await run(None)
    print(f"{call.name} unchanged: {outcome_of(result)}")
    if result.verdict != "correct":
        print(f"    Its faults are left out. {result.message}")
        return
    for fault in call.faults():
        rows.append(Row(fault, Finding(True, "not asked"), await run(fault)))
        print(rows[-1])


def report(rows: list[Row]) -> None:
    print("\n| class | injected | changed the result | caught by kettle | caught by classic_pass |")
    print("|---|---|---|---|---|")
    for kind in [*RULES, *CLASSES, "all"]:
        if injected := [row for row in rows if kind in (row.fault.kind, "all")]:
            changed = [row for row in injected if row.finding.changed]
            caught = sum(row.caught for row in changed)
            classic = sum(row.caught_by_classic for row in changed)
            print(f"| {kind} | {len(injected)} | {len(changed)} | {caught} | {classic} |")
    print("\nChanged the result, and not caught:")
    for row in rows:
        if row.finding.changed and not row.caught:
            print(f"{row}\n    {row.result.message[:300]}")
    print("\nNot `correct`, though the oracle saw no change:")
    for row in rows:
        if not row.finding.changed and row.result.verdict != "correct":
            print(f"{row}\n    {row.result.message[:300]}")


def main() -> int:
    parser = command_line(__doc__)
    parser.add_argument("--faults", type=int, help=f"how many are seeded; by default {FAULTS}")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--judges", type=int, default=1)
    parser.add_argument("--backward", action="store_true", help="faults in backward passes")
    options = parser.parse_args()
    count = FAULTS[options.device] if options.faults is None else options.faults
    calls = written_calls(backward=options.backward)

    torch.set_num_threads(1)  # the oracle forks
    make = make_backward_families if options.backward else make_families
    families = make(options.device, count, options.seed)
    examined = list(zip(families, examine(families, options.device), strict=True))
    changed = sum(finding.changed for _, findings in examined for finding in findings[1:])
    print(f"By the oracle, {changed} of {count} faults change the result.")

    rows: list[Row] = []

    async def grade_all(executor: LocalExecutor) -> None:
        await asyncio.gather(*(grade(executor, *pair, options.seed, rows) for pair in examined))
        for call in calls:
            await grade_written(executor, call, options.device, options.seed, rows)

    with LocalExecutor(options.device, options.judges) as executor:
        run_until(options.deadline, executor, grade_all(executor))
    report(rows)
    return int(len(rows) < count + sum(len([*call.faults()]) for call in calls))


if __name__ == "__main__":
    sys.exit(main())
