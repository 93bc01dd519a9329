"""The disassemble job: the machine code of the kernels that one call launches."""

from collections.abc import Mapping, Sequence

from kettle.judge.context import JobContext
from kettle.judge.tasks.binaries.machine_code import MachineCode
from kettle.judge.tasks.specimen import Specimen
from kettle.records.analysis import Disassembly
from kettle.records.job import Inspection
from kettle.wire.replies import Work

_MOST_KERNELS = 8
_NO_PTX = (
    "The build kept no PTX. CuTe DSL and TileLang keep none; elsewhere, leave out any -arch or "
    "-gencode flag."
)


def disassemble(context: JobContext, specimen: Specimen) -> Disassembly:
    gpu, wanted = specimen.require_gpu("disassembler"), context.job.inspection
    with specimen.opened():
        own = [work for work in specimen.watched_call().work if work.own and work.shape]
        named = [work for work in own if wanted.kernel in work.name][:_MOST_KERNELS]
        context.notes.progress("Disassembling")
        with context.workers.leaving_device():
            return describe_code(own, specimen.code_of(gpu, named), wanted)


def describe_code(
    launched: Sequence[Work], code: Mapping[str, Sequence[MachineCode]], wanted: Inspection
) -> Disassembly:
    works = [work for work in launched if wanted.kernel in work.name]
    if not works:
        names = ", ".join(work.name.partition("(")[0][:60] for work in launched[:_MOST_KERNELS])
        note = f"No kernel's name contains {wanted.kernel[:60]!r}. The call launches: {names}."
        return Disassembly(note=note if launched else "CUPTI saw no kernel of the solution's own.")
    works = [work for work in works if code.get(work.symbol)][:_MOST_KERNELS]
    if not works:
        return Disassembly(
            note="There is no machine code for this device in what was built. NVRTC keeps none; "
            "elsewhere, leave out any -arch or -gencode flag."
        )
    first, *rivals = code[works[0].symbol]
    excerpt = first.excerpt(works[0].name, wanted.listing)
    notes = [] if excerpt else [_NO_PTX]
    if rivals:
        notes.append(
            "Several compiled variants fit the launch, and this may not be the one that ran."
        )
    return Disassembly(
        kernels=tuple(code[work.symbol][0].describe(work.name) for work in works),
        excerpt=excerpt,
        note=" ".join(notes) or None,
    )
