"""Answers that are not unique: ties that PyTorch leaves open, and a problem's own `check`."""

from dataclasses import dataclass

from kettle.judge.draws import Draw
from kettle.judge.workers.reference import Reference
from kettle.records.job_record import JobFailed
from kettle.wire import protocol, replies
from kettle.wire.tree import Values

_NO_CHOICE_FITS = (
    " PyTorch leaves the choice among equal values open, and kettle compared with the valid choice "
    "closest to yours. Look for an index that is taken twice, or a value that is passed over."
)
_SEARCH_GAVE_UP = (
    " kettle found no valid choice among equal values that gives this, but could not try them all. "
    "Break ties towards the lowest index, or give the problem a `check`."
)


@dataclass(frozen=True)
class Followed:
    """The reference's last call again, choosing among ties as the solution seems to have."""

    outputs: Values
    certain: bool  # that no other choice comes closer

    @property
    def advice(self) -> str:
        return _NO_CHOICE_FITS if self.certain else _SEARCH_GAVE_UP


def follow_choices(
    reference: Reference, draw: Draw, random_seed: int | None, actual: Values
) -> Followed | None:
    """Tries the usual choices; asked again about the same call, it searches.

    The truth and the sensitivities of that call then make the same choices.
    """
    _hand_over(reference, actual)
    request = protocol.FollowChoices(inputs=reference.give(draw), random_seed=random_seed)
    chosen = reference.try_asking(request, replies.Chosen, "while choosing among ties")
    if chosen is None:
        return None
    outputs = reference.worker.copy(chosen.tree)
    fits = [t.shape for t in outputs.tensors] == [t.shape for t in actual.tensors]
    return Followed(outputs, chosen.certain) if fits else None


def complaint_about(
    reference: Reference, draw: Draw, random_seed: int | None, actual: Values
) -> str | None:
    """What the problem's `check` finds wrong. It must have nothing against the reference."""
    _hand_over(reference, actual)
    if (complaint := _run_check(reference, draw, random_seed, of_reference=False)) is None:
        return None
    if (own := _run_check(reference, draw, random_seed, of_reference=True)) is None:
        return complaint
    if draw.variation is not None:  # values that the check was not written for
        return None
    message = f"The problem's `check` fails the reference's own outputs on {draw.label}: {own}"
    raise JobFailed("problem_error", "reference_failed", message)


def format_complaint(reference: Reference, draw: Draw, actual: Values) -> str | None:
    """What the checker of the problem's benchmark finds wrong."""
    _hand_over(reference, actual)
    return _run_check(reference, draw, None, of_reference=False, by_format=True)


def _run_check(
    reference: Reference,
    draw: Draw,
    random_seed: int | None,
    *,
    of_reference: bool,
    by_format: bool = False,
) -> str | None:
    request = protocol.RunCheck(
        inputs=reference.give(draw),
        random_seed=random_seed,
        of_reference=of_reference,
        by_format=by_format,
    )
    try:
        return reference.ask(request, replies.Checked, "in `check`").complaint
    except JobFailed as failed:  # such as on an index that is out of range
        if failed.failure.verdict != "problem_error":
            raise
        reference.recover()
        return str(failed)


def _hand_over(reference: Reference, actual: Values) -> None:
    request = protocol.HoldAnswer(outputs=reference.give(Draw("the solution's outputs", actual)))
    reference.ask(request, replies.Done, "while taking the solution's outputs")
