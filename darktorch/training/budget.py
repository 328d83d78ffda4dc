"""Fitting a run into `--time`."""

from darktorch.data.batches import BatchMaker
from darktorch.settings import TrainSettings

_SETTLING_STEPS = 2  # these pay for warming up and compiling, so they say nothing of the pace
_TELLING_STEPS = 20  # so that one slow step cannot end a long run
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
        if self._since is None and done >= self._first_step + _SETTLING_STEPS:
            self._since = done, seconds
        steps, took = (done - self._since[0], seconds - self._since[1]) if self._since else (0, 0.0)
        if not steps or (steps < _TELLING_STEPS and took < 0.05 * self._seconds):
            return min(max(planned, done + _TELLING_STEPS), self._most_steps)
        left = (self._seconds - seconds - min(_CLOSING_SECONDS, 0.2 * self._seconds)) * steps / max(took, 1e-3)
        return min(done + max(int(left - self._validation_steps), 1), self._most_steps)
