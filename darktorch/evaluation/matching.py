"""Darknet's way of pairing detections with objects, which also serves the curves and the pictures of mistakes."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from darktorch.boxes import aligned_iou, area, intersection
from darktorch.data.index import Indices, Split
from darktorch.evaluation.predictions import Predictions

MATCH_IOU = 0.5
NO_OBJECT = -1
_CHUNK = 20_000  # detections at a time, which bounds the pairs in memory


class Matches(NamedTuple):
    objects: Indices  # [n] the object that each detection found, or NO_OBJECT
    excused: NDArray[np.bool_]  # [n] found nothing, but lies in an ignored region


def match(predictions: Predictions, split: Split, *, by_class: bool = True) -> Matches:
    """A detection claims the object that it overlaps most. Of several that claim one, the best scored gets it."""
    count = len(predictions.scores)
    claimed, excused = np.full(count, NO_OBJECT), np.zeros(count, bool)
    for start in range(0, count, _CHUNK):
        objects, detections = split.objects_of(predictions.images[start : start + _CHUNK])
        detections += start
        if by_class:
            same = split.labels[objects] == predictions.labels[detections]
            objects, detections = objects[same], detections[same]
        found, truth = torch.from_numpy(predictions.boxes[detections]).double(), torch.from_numpy(split.boxes[objects])
        ignored = split.ignored[objects]
        excused[detections[ignored & (intersection(found, truth) > MATCH_IOU * area(found)).numpy()]] = True
        overlap = aligned_iou(found, truth).numpy()
        pairs = np.flatnonzero(~ignored & (overlap > MATCH_IOU))
        pairs = pairs[np.argsort(-overlap[pairs], kind="stable")]
        claimants, best = np.unique(detections[pairs], return_index=True)
        claimed[claimants] = objects[pairs[best]]
    objects, winners = np.unique(claimed, return_index=True)
    matched = np.full(count, NO_OBJECT)
    matched[winners] = objects
    return Matches(matched, excused & (matched == NO_OBJECT))
