"""Fitting a run into `--time`."""

from darktorch.data.batches import BatchMaker
from darktorch.settings import TrainSettings

_SETTLING_STEPS = 2  # these pay for warming up and compiling, so they say nothing of the pace
_CLOSING_SECONDS = 4.0  # for the last checkpoints and the report
_VALIDATION_COST = 0.5  # of an image, against training on it
_ENDLESS = 1 << 40


class Budget:
    def __init__(self, settings: TrainSettings, batches: BatchMaker, validation_images: int) -> None:
        self._seconds = 60 * (settings.time or 0)
        self._most_steps = settings.epochs * batches.steps_per_epoch if settings.epochs else _ENDLESS
        self._validation_steps = _VALIDATION_COST * validation_images / batches.batch_size
        self._first_step: int | None = None
        self._since: tuple[int, float] | None = None

    def total_steps(self, done: int, seconds: float, planned: int) -> int:
        """The step to end on, at the pace so far, which includes validation and saving."""
        if self._first_step is None:
            self._first_step = done
        if self._since is None:
            if done >= self._first_step + _SETTLING_STEPS:
                self._since = done, seconds
            return min(max(planned, done + _SETTLING_STEPS + 2), self._most_steps)
        pace = (seconds - self._since[1]) / max(done - self._since[0], 1)
        left = (self._seconds - seconds - min(_CLOSING_SECONDS, 0.2 * self._seconds)) / pace - self._validation_steps
        return min(done + max(int(left), 1), self._most_steps)
