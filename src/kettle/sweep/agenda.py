"""What a sweep has left to do, from its config and its folder alone."""

from kettle.backends.table import default_backend
from kettle.runs.layout import SweepRun
from kettle.sweep.changes import outdated, terms_of
from kettle.sweep.folder import read_record, read_stored
from kettle.sweep.plan import Cell, Sweep
from kettle.sweep.tally import Tally


class Agenda:
    """Reads, and writes nothing. Raises `UsageError` if the config no longer fits the folder."""

    def __init__(self, sweep: Sweep) -> None:
        self.sweep = sweep
        self.earlier = read_record(sweep.folder, SweepRun)
        self.terms = terms_of(sweep, self.earlier)
        self.stored, self.unreadable = read_stored(sweep.folder)
        # Begun under other terms, with nothing paid for: these begin again.
        self.outdated = (
            outdated(sweep, self.earlier, self.terms, self.stored) if self.earlier else set()
        )
        self.lay_out(self.earlier.environment.device.kind if self.earlier else None)

    def lay_out(self, device_kind: str | None) -> None:
        """The device decides the backend of a config that names none."""
        backend = default_backend(device_kind).name if device_kind else None
        self.cells = {cell.id: cell for cell in self.sweep.cells(backend)}
        self.tally = Tally(self.cells, self.stored)

    def pending(self) -> list[Cell]:
        """Those that have begun come first, since they are partly paid for."""
        begun = (id_ for id_, episode in self.stored.items() if not episode.is_finished)
        logged = self.stored.keys() | self.unreadable.keys()
        fresh = (cell for id_, cell in self.cells.items() if id_ not in logged)
        return [*(self.cells[id_] for id_ in begun if id_ in self.cells), *fresh]

    def notes(self) -> list[str]:
        """Logs that cannot be read, and how the config differs from the one that last ran."""
        notes = list(self.unreadable.values())
        if self.earlier and self.earlier.planned != len(self.cells):
            notes.append(f"The plan has changed from {self.earlier.planned:,} episodes.")
        if strays := len(self.stored.keys() - self.cells.keys()):
            notes.append(f"Episodes that the config no longer names stay in the folder: {strays:,}")
        return notes
