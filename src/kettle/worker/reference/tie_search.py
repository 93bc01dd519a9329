"""A search among ties, for an answer that does not show which of them were chosen.

A tie is a group of equal values in one row. A few runs, each of which reorders half of the ties,
tell which elements of the answer depend on which tie. Then each further run tries one swap in all
ties at once, and each tie keeps the swap if its own elements come closer. Where swaps
get no further, the rows that are still wrong are given random choices.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from kettle.worker.reference.choices import Choice, Policy

Tensors = Sequence[torch.Tensor]

# Ties that share elements tell nothing when both are tried, so later passes take only some.
_SHARES = (1, 0.5, 0.5, 0.25, 0.25)
_TRIED_ALONE_UP_TO = 24
_MOST_RUNS = 3000
# Random choices: how many may bring a row no closer, and how many may not even move it.
_PATIENCE, _PATIENCE_IF_STILL = 400, 24


class _OutOfRuns(Exception):
    pass


@dataclass(frozen=True)
class _Ties:
    """Those of one choice. `members` and `places` are flat, and follow each row's ranking."""

    shape: torch.Size
    members: torch.Tensor  # where each ranked element lies in the flattened keys
    places: torch.Tensor  # its priority
    starts: torch.Tensor  # of each tie, in both
    sizes: torch.Tensor
    taken: torch.Tensor  # how many of each tie are in the result

    @classmethod
    def of(cls, choice: Choice, priority: torch.Tensor) -> "_Ties":
        ranked = choice.ranked(priority)
        keys, width = choice.keys.gather(1, ranked), ranked.shape[1]
        begins = torch.ones_like(ranked, dtype=torch.bool)
        begins[:, 1:] = keys[:, 1:] != keys[:, :-1]
        starts = begins.flatten().nonzero()[:, 0]
        sizes = starts.diff(append=starts.new_tensor([ranked.numel()]))
        taken = (choice.count - starts % width).minimum(sizes)
        tied = (sizes > 1) & (taken > 0)
        offsets = torch.arange(len(ranked), device=ranked.device)[:, None] * width
        places = priority.gather(1, ranked).flatten()
        members = (ranked + offsets).flatten()
        return cls(ranked.shape, members, places, starts[tied], sizes[tied], taken[tied])

    def priority(self) -> torch.Tensor:
        return torch.empty_like(self.places).scatter(0, self.members, self.places).view(self.shape)

    def swapped(self, which: torch.Tensor, first: torch.Tensor, second: torch.Tensor) -> "_Ties":
        """With two members of each of these ties in each other's places."""
        which, first, second = (each.to(self.starts.device) for each in (which, first, second))
        here, there = (self.starts + first)[which], (self.starts + second)[which]
        members = self.members.clone()
        members[here], members[there] = self.members[there], self.members[here]
        return replace(self, members=members)


Plan = dict[int, _Ties]  # both by the choice's number
Priorities = dict[int, torch.Tensor]


class TieSearch:
    def __init__(
        self,
        run: Callable[[Policy], Tensors],
        distance: Callable[[Tensors, Tensors], torch.Tensor],
        answer: Tensors,
        start: Policy,
        deadline: float,
    ) -> None:
        self._run_with, self._distance, self._answer = run, distance, answer
        self._start, self._deadline = start, deadline
        self._runs = 0
        self._generator = torch.Generator().manual_seed(0)
        self._plan: Plan = {}
        self._best: Priorities = {}
        self._refuted = self._moves_wrong = False
        self._take_stock()

    def policy(self) -> Policy:
        return _policy_of(self._best, self._start)

    def improve(self) -> bool:
        """Whether it is certain that no choice gives the answer, if none was found."""
        try:
            while self._misses.any() and any(self._attempts()):
                self._refuted = self._moves_wrong = False
                self._take_stock()
        except _OutOfRuns:
            return self._refuted
        return self._refuted or not self._moves_wrong

    def _take_stock(self) -> None:
        """One choice changes the values that later ones choose among."""
        policy, plan = self.policy(), {}

        def noting(choice: Choice) -> torch.Tensor:
            priority = policy(choice)
            plan[choice.number] = _Ties.of(choice, priority)
            return priority

        self._outputs = self._run_with(noting)
        self._plan, self._misses = plan, self._distance(self._outputs, self._answer)
        none = torch.zeros(0, dtype=torch.long)
        self._sizes = torch.cat([none, *(ties.sizes.cpu() for ties in plan.values())])
        self._taken = torch.cat([none, *(ties.taken.cpu() for ties in plan.values())])

    def _attempts(self) -> Iterator[bool]:
        """Whether each came closer to the answer, the likeliest first."""
        count = len(self._sizes)
        if not count:
            return
        yield self._try(torch.ones(count, dtype=torch.bool))
        for rows in {ties.shape[0] for ties in self._plan.values() if len(ties.starts)}:
            yield self._try_at_random(rows)
        for share in _SHARES if count > 1 else ():
            yield self._try(self._uniform() < share)
        if count <= _TRIED_ALONE_UP_TO:
            yield from map(self._try, torch.eye(count, dtype=torch.bool))

    def _try_at_random(self, rows: int) -> bool:
        """For outputs that have these rows too. Each row's choices change together, as a token's
        do on its way through a router that first picks groups, and then experts.
        """
        counts = [tensor.numel() for tensor in self._answer]

        def by_row(misses: torch.Tensor) -> torch.Tensor:
            parts = (part for part in misses.split(counts) if len(part) and not len(part) % rows)
            return sum((part.view(rows, -1).sum(1).cpu() for part in parts), torch.zeros(rows))

        def mixed(kept: Priorities, other: Priorities, which: torch.Tensor) -> Priorities:
            changed = {
                n: torch.where(which.to(p.device)[:, None], p, kept[n]) for n, p in other.items()
            }
            return kept | changed

        best = _priorities(self._plan)
        missed, left = by_row(self._misses), torch.full((rows,), _PATIENCE_IF_STILL)
        varied = torch.zeros(rows, dtype=torch.bool)
        while (which := (missed > 0) & (left > 0)).any():
            drawn = {n: self._shuffled(p) for n, p in best.items() if len(p) == rows}
            now = by_row(self._distance(self._run(mixed(best, drawn, which)), self._answer))
            closer, moved = which & (now < 0.99 * missed), (now - missed).abs() > 0.01 * missed
            left = torch.where(closer | (moved & ~varied), _PATIENCE, left - 1)
            varied |= moved
            best, missed = mixed(best, drawn, closer), torch.where(closer, now, missed)
        self._moves_wrong |= bool(varied.any())
        return self._keep_if_closer(best)

    def _keep_if_closer(self, priorities: Priorities) -> bool:
        if closer := bool(
            self._distance(self._run(priorities), self._answer).sum() < 0.9999 * self._misses.sum()
        ):
            self._best = priorities
        return closer

    def _shuffled(self, like: torch.Tensor) -> torch.Tensor:
        seed = int(torch.randint(2**31, (), generator=self._generator))
        generator = torch.Generator(like.device).manual_seed(seed)
        return torch.rand(like.shape, generator=generator, device=like.device).argsort(dim=1)

    def _try(self, group: torch.Tensor) -> bool:
        """Whether some swaps within these ties came closer to the answer."""
        owners = self._owners(group)
        before = self._by_owner(self._misses, owners)
        missed, plan = before, self._plan
        for first in range(int(self._taken.max())):
            for second in range(first + 1, int(self._sizes.max())):
                which = (missed > 0) & (self._taken > first) & (self._sizes > second)
                if not which.any():
                    break
                pair = [torch.full_like(self._sizes, place) for place in (first, second)]
                outputs = self._run(_priorities(_swapped(plan, which, *pair)))
                now = self._by_owner(self._distance(outputs, self._answer), owners)
                closer = which & (now < 0.99 * missed)
                plan, missed = _swapped(plan, closer, *pair), torch.where(closer, now, missed)
        if (missed < before).any():
            return self._keep_if_closer(_priorities(plan))
        if group.all() and sum(len(ties.starts) > 0 for ties in plan.values()) == 1:
            # Swaps reach all that these ties can give, and no other choice has a say.
            few = (self._taken == 1) | (self._sizes <= 3)
            self._refuted |= bool(((missed > 0) & few).any())
        return False

    def _owners(self, group: torch.Tensor) -> torch.Tensor:
        """For each element of the answer, the one tie that moves it; else the number of ties."""
        count = len(self._sizes)
        first = (self._uniform() * self._taken).long()
        # Across the cut if there is one, since the order within it may not matter.
        cut = torch.where(self._taken < self._sizes, self._taken, 0)
        second = cut + (self._uniform() * (self._sizes - cut)).long()
        second = torch.where(second == first, (first + 1) % self._sizes, second)

        def moved_by(which: torch.Tensor) -> torch.Tensor:
            outputs = self._run(_priorities(_swapped(self._plan, which, first, second)))
            return self._distance(self._outputs, outputs) > 0

        owned = moved_by(group)
        owners = torch.zeros_like(owned, dtype=torch.long)
        if not (owned & (self._misses > 0)).any():
            return owners + count
        self._moves_wrong = True
        numbers, ties = group.cumsum(0) - 1, group.nonzero()[:, 0].to(owners.device)
        for bit in range((len(ties) - 1).bit_length()):
            is_set = (numbers >> bit) % 2 == 1
            by_set = moved_by(group & is_set)
            owned &= by_set != moved_by(group & ~is_set)
            owners += by_set.long() << bit
        owned &= owners < len(ties)
        return torch.where(owned, ties[owners.clamp_max(len(ties) - 1)], count)

    def _by_owner(self, misses: torch.Tensor, owners: torch.Tensor) -> torch.Tensor:
        return misses.new_zeros(len(self._sizes) + 1).index_add_(0, owners, misses)[:-1].cpu()

    def _uniform(self) -> torch.Tensor:
        return torch.rand(len(self._sizes), generator=self._generator, device="cpu")

    def _run(self, priorities: Priorities) -> Tensors:
        self._runs += 1
        if self._runs > _MOST_RUNS or time.monotonic() > self._deadline:
            raise _OutOfRuns
        return self._run_with(_policy_of(priorities, self._start))


def _swapped(plan: Plan, *columns: torch.Tensor) -> Plan:
    counts = [len(ties.starts) for ties in plan.values()]
    parts = zip(plan.items(), *(column.split(counts) for column in columns), strict=True)
    return {n: ties.swapped(*own) if own[0].any() else ties for (n, ties), *own in parts}


def _priorities(plan: Plan) -> Priorities:
    return {number: ties.priority() for number, ties in plan.items()}


def _policy_of(priorities: Priorities, otherwise: Policy) -> Policy:
    def policy(choice: Choice) -> torch.Tensor:
        known = priorities.get(choice.number)
        fits = known is not None and known.shape == choice.keys.shape
        return priorities[choice.number] if fits else otherwise(choice)

    return policy
