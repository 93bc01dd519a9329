"""The folder that `accelerate` writes. All of it but work/ is what `apply` needs."""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.resources import files
from pathlib import Path

from filelock import FileLock, Timeout

from kettle.acceleration.problems import Subject
from kettle.acceleration.record import Accelerated
from kettle.acceleration.runtime.applying import RECORD
from kettle.acceleration.runtime.sources import digest
from kettle.acceleration.tables import as_text, conclusions, folder_tables
from kettle.common.errors import UsageError
from kettle.common.files import write_atomically, writing
from kettle.common.text import slug
from kettle.records.guard import Guard
from kettle.report.pages import tables_page

_LOCK = "accelerate.lock"
_KERNEL_FOLDER = re.compile(r"\w+-[0-9a-f]{16}")


class Folder:
    def __init__(self, path: Path) -> None:
        self.path, self.work = path, path / "work"
        self.page = path / "report.html"
        self.drafts = self.work / "kernels"  # every kernel that the judge has confirmed

    @contextmanager
    def held(self) -> Iterator[None]:
        is_ours = (self.work / _LOCK).exists() or (self.path / RECORD).is_file()
        if (
            self.path.exists()
            and not is_ours
            and (not self.path.is_dir() or any(self.path.iterdir()))
        ):
            raise UsageError(f"{self.path} holds other files. Name a new or an empty folder.")
        with writing(self.path):
            self.drafts.mkdir(parents=True, exist_ok=True)
            (self.work / _LOCK).touch()
        lock = FileLock(self.work / "running.lock", blocking=False)
        try:
            lock.acquire()
        except Timeout:
            raise UsageError(f"Another process is writing to {self.path}.") from None
        try:
            yield
        finally:
            lock.release()

    def problem_file(self, subject: Subject, purpose: str = "problems") -> Path:
        """The same for the same code and shapes, in any process."""
        variant = subject.variant
        key = digest(repr((variant.description, variant.autocast, subject.names, _kinds(subject))))
        return self.work / purpose / f"{_word(subject.site.name)}-{key[:8]}.py"

    def known_guard(self, key: str) -> Guard | None:
        try:
            return Guard.model_validate_json((self.work / f"guard-{key}.json").read_bytes())
        except (OSError, ValueError):
            return None

    def keep_guard(self, key: str, guard: Guard) -> None:
        with writing(self.path):
            write_atomically(self.work / f"guard-{key}.json", guard.model_dump_json())

    def add_kernel(self, name: str, key: str, solution: str, problem: str) -> str:
        """Returns its file's name, from `drafts` now and from the folder if it is kept."""
        folder = self.drafts / f"{_word(name)}-{key}"
        with writing(self.path):
            folder.mkdir(exist_ok=True)
            write_atomically(folder / "kernel.py", solution)
            write_atomically(folder / "problem.py", problem)
        return f"{folder.name}/kernel.py"

    def publish(self, record: Accelerated) -> None:
        """An earlier result stays usable until the new record takes its place."""
        kept = {Path(v.kernel).parent.name for each in record.replaced for v in each.variants}
        package = files("kettle.acceleration")
        tables, closing = folder_tables(record), conclusions(record)
        with writing(self.path):
            for name in kept:
                for file in (self.drafts / name).glob("*.py"):
                    _copy(file, self.path / name)
            for part in (package / "runtime").iterdir():
                if part.name.endswith(".py"):
                    _copy(Path(str(part)), self.path / "runtime")
            for file in Path(str(files("kettle.standalone"))).glob("*.py"):
                _copy(file, self.path / "runtime" / "guarded")
            entry = (package / "templates" / "apply.py.jinja").read_text(encoding="utf-8")
            write_atomically(self.path / "apply.py", entry)
            write_atomically(self.path / RECORD, record.model_dump_json(indent=1))
            write_atomically(self.path / "report.txt", as_text(*tables, closing=closing) + "\n")
            write_atomically(self.page, tables_page(f"Kernels for {record.model}", closing, tables))
            for old in self.path.iterdir():
                if _KERNEL_FOLDER.fullmatch(old.name) and old.name not in kept:
                    # It may be the only copy of what a language model wrote.
                    shutil.copytree(old, self.drafts / old.name, dirs_exist_ok=True)
                    shutil.rmtree(old)


def _copy(file: Path, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    write_atomically(folder / file.name, file.read_bytes().decode())


def _word(name: str) -> str:
    return slug(name.lower(), "_")[:60] or "site"


def _kinds(subject: Subject) -> list[object]:
    return [each.arguments for each in subject.variant.workloads.values()]
