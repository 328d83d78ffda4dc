"""COCO's mAP. This is the only module that knows which library computes it."""

from typing import NamedTuple

import hotcoco
import numpy as np
from numpy.typing import NDArray

from darktorch.data.index import Split
from darktorch.evaluation.predictions import Predictions, to_xywh

FIGURES = {
    "map": "AP",
    "map50": "AP50",
    "map75": "AP75",
    "map_small": "AP small",
    "map_medium": "AP medium",
    "map_large": "AP large",
    "mar1": "AR1",
    "mar10": "AR10",
    "mar100": "AR100",
    "mar_small": "AR small",
    "mar_medium": "AR medium",
    "mar_large": "AR large",
}


class CocoScores(NamedTuple):
    figures: dict[str, float | None]  # None where the split has no object of that size
    class_ap: NDArray[np.float64]  # [C]; NaN for a class with no objects
    class_ap50: NDArray[np.float64]


def coco_scores(predictions: Predictions, split: Split, classes: int) -> CocoScores:
    images = [
        {"id": image, "height": height, "width": width} for image, (height, width) in enumerate(split.sizes_hw.tolist())
    ]
    categories = [{"id": label, "name": str(label)} for label in range(classes)]
    truth = hotcoco.COCO.from_arrays(
        images, categories, split.owners, split.labels, to_xywh(split.boxes), area=split.areas, iscrowd=split.ignored
    )
    results = np.column_stack([predictions.images, to_xywh(predictions.boxes), predictions.scores, predictions.labels])
    evaluation = hotcoco.COCOeval(truth, truth.load_res(results), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summary_lines()  # fills `stats` without printing
    assert evaluation.eval is not None
    precision = np.asarray(evaluation.eval["precision"])[..., 0, -1]  # [IoU, recall, class] for all sizes
    precision = np.where(precision < 0, np.nan, precision)
    figures = {
        name: float(value) if value >= 0 else None for name, value in zip(FIGURES, evaluation.stats, strict=True)
    }
    return CocoScores(figures, precision.mean((0, 1)), precision[0].mean(0))
