"""A case, widened or narrowed by what its kernel passed. dimensions.py does so for its sizes."""

from collections.abc import Mapping

from kettle.records.guard import Case


def without_failed(case: Case, verdicts: Mapping[str, str], labels: Mapping[int, int]) -> Case:
    """Without the twists that it failed. Where the original fails too, there is none to miss."""
    failed = {twist for twist, each in verdicts.items() if each not in ("correct", "problem_error")}
    inputs = tuple(
        each.model_copy(update={"without": labels.get(index) if "ignored" in failed else None})
        for index, each in enumerate(case.inputs)
    )
    return case.model_copy(update={"inputs": inputs, "same_offsets": "offset" in failed})


def with_any_values(case: Case) -> Case:
    inputs = tuple(each.model_copy(update={"digest": None}) for each in case.inputs)
    return case.model_copy(update={"inputs": inputs})


def for_copies(case: Case) -> Case:
    """Copies get no gradients, and an operator would have to make them anew in each call."""
    changes: dict[str, object] = {
        field: tuple(each.model_copy(update={"gradient": False}) for each in getattr(case, field))
        for field in ("inputs", "weights")
    }
    reason = "the kernel keeps copies of its weights, which an operator cannot"
    return case.model_copy(update=changes | {"no_operator": reason})
