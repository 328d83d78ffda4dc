"""What a model gets wrong at one confidence threshold."""

from typing import NamedTuple

import numpy as np

from darktorch.data.index import Indices, Split
from darktorch.evaluation.matching import NO_OBJECT, match
from darktorch.evaluation.predictions import Predictions


class ImageMistakes(NamedTuple):
    image: int
    hits: Predictions
    false_alarms: Predictions
    missed: Indices  # objects of the split


def confusion_matrix(confident: Predictions, split: Split, classes: int) -> Indices:
    """Counts by [true class, predicted class]. The last row and column stand for the background."""
    matches = match(confident, split, by_class=False)
    missed = np.setdiff1d(np.flatnonzero(~split.ignored), matches.objects)
    truth = np.append(split.labels, classes)[matches.objects]  # NO_OBJECT picks the appended background
    matrix = np.zeros((classes + 1, classes + 1), np.int64)
    np.add.at(matrix, (truth[~matches.excused], confident.labels[~matches.excused]), 1)
    np.add.at(matrix[:, classes], split.labels[missed], 1)
    return matrix


def worst_images(confident: Predictions, split: Split, count: int) -> list[ImageMistakes]:
    matches = match(confident, split)
    is_hit = matches.objects != NO_OBJECT
    is_false = ~is_hit & ~matches.excused
    missed = np.setdiff1d(np.flatnonzero(~split.ignored), matches.objects)
    missed_in = split.owners[missed]
    errors = np.bincount(np.concatenate([confident.images[is_false], missed_in]), minlength=len(split))
    return [
        ImageMistakes(
            image,
            confident.select(is_hit & (confident.images == image)),
            confident.select(is_false & (confident.images == image)),
            missed[missed_in == image],
        )
        for image in np.argsort(-errors, kind="stable")[:count].tolist()
        if errors[image]
    ]
