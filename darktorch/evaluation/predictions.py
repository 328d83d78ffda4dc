"""All the detections on a split, as flat arrays."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from darktorch.data.index import Indices, Split


class Predictions(NamedTuple):
    """In order of image, and best first within an image."""

    images: Indices  # [n]
    boxes: NDArray[np.float32]  # [n, 4]
    scores: NDArray[np.float32]  # [n]
    labels: Indices  # [n]

    def select(self, which: Any) -> "Predictions":
        return Predictions(*(array[which] for array in self))


def concatenate(parts: Sequence[Predictions]) -> Predictions:
    nothing = Predictions(
        np.empty(0, np.int64), np.empty((0, 4), np.float32), np.empty(0, np.float32), np.empty(0, np.int64)
    )
    joined = Predictions(*map(np.concatenate, zip(nothing, *parts, strict=True)))
    return joined.select(np.argsort(joined.images, kind="stable"))


def to_xywh(boxes: NDArray[Any]) -> NDArray[np.float64]:
    corners = boxes.astype(np.float64)
    return np.concatenate([corners[:, :2], corners[:, 2:] - corners[:, :2]], 1)


def coco_results(predictions: Predictions, split: Split, category_ids: Sequence[int]) -> list[dict[str, Any]]:
    """COCO's results format, with the dataset's own ids and exactly the numbers that were scored."""
    columns = predictions.images, to_xywh(predictions.boxes), predictions.scores, predictions.labels
    return [
        {"image_id": split.image_ids[image], "category_id": category_ids[label], "bbox": box, "score": score}
        for image, box, score, label in zip(*(column.tolist() for column in columns), strict=True)
    ]
