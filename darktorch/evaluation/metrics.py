"""`Metrics`: the figures of one evaluation."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from darktorch.data.index import Split
from darktorch.evaluation.coco_map import FIGURES, coco_scores
from darktorch.evaluation.curves import GRID, Curves, class_curves
from darktorch.evaluation.matching import match
from darktorch.evaluation.predictions import Predictions
from darktorch.hardware import PRECISION_NAMES
from darktorch.inference.pipeline import Pipeline
from darktorch.settings import Protocol
from darktorch.tables import format_table

CLASS_COLUMNS = ("class", "objects", "precision", "recall", "F1", "AP50", "AP")


@dataclass(frozen=True)
class ClassScore:
    """Precision, recall and F1 are at `Metrics.best_conf`. None stands where a class has no objects."""

    name: str
    objects: int
    precision: float | None
    recall: float | None
    f1: float | None
    ap50: float | None
    ap: float | None


@dataclass(frozen=True)
class Metrics:
    map: float  # COCO's, over IoU 0.50:0.95
    map50: float  # by the protocol asked for
    images: int
    best_conf: float  # the threshold with the best mean F1
    coco: Mapping[str, float | None]  # COCO's twelve figures
    per_class: Sequence[ClassScore]
    protocol: Mapping[str, Any]
    curves: Curves = field(repr=False, compare=False)

    def to_json(self) -> str:
        plain = {"images": self.images, "best_conf": self.best_conf, "protocol": self.protocol}
        figures = {**self.coco, "map": self.map, "map50": self.map50}
        return json.dumps({**figures, **plain, "per_class": list(map(asdict, self.per_class))}, indent=2) + "\n"

    def class_rows(self) -> list[tuple[Any, ...]]:
        return [tuple(vars(score).values()) for score in self.per_class]

    def class_table(self) -> str:
        return format_table(CLASS_COLUMNS, [row for row in self.class_rows() if row[1]])

    def coco_table(self) -> str:
        return format_table(list(FIGURES.values()), [list(self.coco.values())])

    def describe_protocol(self) -> str:
        protocol = self.protocol
        return (
            f"{protocol['name']} protocol, {'x'.join(map(str, protocol['size']))} {protocol['resize']}, "
            f"{protocol['precision']}, score above {protocol['conf_thres']:g}, NMS {protocol['iou_thres']:g}, "
            f"at most {protocol['max_det']:,} detections{', augmented' * protocol['augment']}"
        )


def protocol_of(pipeline: Pipeline, name: Protocol) -> dict[str, Any]:
    fit, rule = pipeline.engine.fit, pipeline.rule
    return {
        "name": name,
        "size": list(fit.size_hw),
        "resize": fit.mode,
        "precision": PRECISION_NAMES[pipeline.engine.dtype],
        "conf_thres": rule.conf_thres,
        "iou_thres": rule.iou_thres,
        "max_det": rule.max_det,
        "augment": pipeline.augment,
    }


def measure(predictions: Predictions, split: Split, names: Sequence[str], protocol: Mapping[str, Any]) -> Metrics:
    coco = coco_scores(predictions, split, len(names))
    matches = match(predictions, split)
    is_darknet = protocol["name"] == "darknet"
    if is_darknet:
        matches.excused[:] = False  # Darknet knows no crowds
    curves = class_curves(predictions, matches, split, len(names))
    best = curves.best
    columns = curves.precision[:, best], curves.recall[:, best], curves.f1[:, best]
    table = zip(
        names,
        curves.objects.tolist(),
        *columns,
        curves.area if is_darknet else coco.class_ap50,
        coco.class_ap,
        strict=True,
    )
    per_class = [
        ClassScore(name, objects, *(float(value) if objects and not math.isnan(value) else None for value in values))
        for name, objects, *values in table
    ]
    # Darknet counts a class with no objects as an AP of 0, where COCO leaves it out.
    map50 = float(curves.area.mean()) if is_darknet else coco.figures["map50"] or 0.0
    return Metrics(
        coco.figures["map"] or 0.0, map50, len(split), float(GRID[best]), coco.figures, per_class, protocol, curves
    )
