"""What the format readers return, before anything is checked."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from darktorch.errors import DatasetError

MAX_CLASSES = 20_000


class Row(NamedTuple):
    """One object, as its file has it."""

    line: int | str  # a line number, or words that locate it in a file with no useful lines
    label: int | str  # a class number or a class name
    x1: float
    y1: float
    x2: float
    y2: float
    ignored: bool = False  # a crowd, or a difficult object
    area: float | None = None  # COCO sorts objects into sizes by the area of their masks


class Sample(NamedTuple):
    image: str
    label_file: str | None  # None where there is no such file
    rows: Sequence[Row] = ()
    size_hw: tuple[float, float] | None = None  # of the image that the rows measure; (1, 1) for fractions
    image_id: int | str | None = None


FRACTIONS = (1.0, 1.0)


class Problem(NamedTuple):
    fatal: bool
    split: str
    kind: str  # says in the plural what happened, to follow a count
    message: str  # place, cause and fix


@dataclass
class Problems:
    """Collects everything that is wrong, so that one pass reports it all."""

    found: list[Problem] = field(default_factory=list)
    split: str = ""  # the one being read

    def error(self, kind: str, message: object) -> None:
        self.found.append(Problem(True, self.split, kind, str(message)))

    def note(self, kind: str, message: object) -> None:
        self.found.append(Problem(False, self.split, kind, str(message)))


def summarise(problems: Sequence[Problem], examples: int) -> list[str]:
    """Lines that count each kind of problem, each followed by its first few."""
    counts = Counter(problem.kind for problem in problems)
    lines = []
    for kind, count in counts.items():
        messages = [problem.message for problem in problems if problem.kind == kind][:examples]
        more = [f"  and {count - examples:,} more"] * (count > examples > 1)
        lines += [f"{kind}: {count:,}", *(f"  {message}" for message in messages), *more]
    return lines


@dataclass
class Contents:
    """A dataset's samples by split, and what its files say about the classes."""

    format: str
    splits: dict[str, list[Sample]] = field(default_factory=dict)
    names: Sequence[str] | None = None
    category_ids: dict[str, int] = field(default_factory=dict)  # COCO's, by class name
    remarks: list[str] = field(default_factory=list)  # choices made on the user's behalf


def names_for_count(count: str, place: str, names: Sequence[str] | None, problems: Problems) -> Sequence[str]:
    """Check a declared number of classes against their names, or number the classes where there are none."""
    if not (count.isdecimal() and len(count) < 9 and 0 < int(count) <= MAX_CLASSES):
        raise DatasetError(f"{place}: {count[:60]!r} is not a number of classes from 1 to {MAX_CLASSES:,}; correct it")
    if names is not None and len(names) != int(count):
        problems.error("class counts", f"{place}: says {count} classes, but {len(names)} are named; make them agree")
    return names or list(map(str, range(int(count))))
