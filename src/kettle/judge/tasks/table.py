"""The jobs that this package adds to a judge's own."""

from kettle.judge.judge import Tasks
from kettle.judge.tasks.binaries.disassembly import disassemble
from kettle.judge.tasks.profile.profiler import profile
from kettle.judge.tasks.sanitize.sanitizer import sanitize

TASKS: Tasks = {"profile": profile, "disassemble": disassemble, "sanitize": sanitize}
