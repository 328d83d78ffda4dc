"""What each epoch of a run came to."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from darktorch.files import write_csv


class Epoch(NamedTuple):
    epoch: int
    box_loss: float
    obj_loss: float
    cls_loss: float
    map50: float | None  # None where the epoch was not validated
    map: float | None
    lr: float
    images_per_second: float
    data_wait: float  # the share of the epoch spent waiting for batches
    seconds: float  # since the run began, not counting the time that it stood stopped

    def describe(self, epochs: int) -> str:
        scores = "" if self.map is None else f"  AP50 {self.map50:.3f}  AP {self.map:.3f}"
        return (
            f"epoch {self.epoch:>{len(str(epochs))}}/{epochs}  box {self.box_loss:.3f}  obj {self.obj_loss:.3f}  "
            f"cls {self.cls_loss:.3f}  {self.images_per_second:4.0f} images/s  data wait {self.data_wait:3.0%}{scores}"
        )


def best_epoch(history: Sequence[Epoch]) -> Epoch | None:
    """The highest AP, and the later of two equal ones."""
    return max((row for row in reversed(history) if row.map is not None), key=lambda row: row.map or 0.0, default=None)


def write_history(history: Sequence[Epoch], path: Path) -> None:
    rows = ([f"{value:.6g}" if isinstance(value, float) else value for value in row] for row in history)
    write_csv(path, Epoch._fields, rows)
