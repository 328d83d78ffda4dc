"""Label files of Darknet and YOLOv5: `class cx cy w h` on each line, as fractions of the image."""

import math

from darktorch.data.disk import Disk, LabelFinder
from darktorch.data.records import FRACTIONS, Problems, Row, Sample
from darktorch.errors import DatasetError

_LARGEST_FRACTION = 2.0  # past this a value is not a box that overhangs its image


def label_finder(disk: Disk) -> LabelFinder:
    return LabelFinder(disk, ".txt", ["labels"])


def read_sample(image: str, label_file: str, disk: Disk, problems: Problems) -> Sample:
    rows = []
    for number, line in enumerate(disk.text(label_file).split("\n"), start=1):
        if fields := line.partition("#")[0].split():
            try:
                rows.append(_parse_row(fields, number))
            except DatasetError as fault:
                problems.error("malformed labels", f"{label_file}:{number}: {fault}")
            else:
                if len(fields) > 5:
                    problems.note("polygons turned into boxes", f"{label_file}:{number}")
    return Sample(image, label_file, rows, FRACTIONS)


def _parse_row(fields: list[str], number: int) -> Row:
    try:
        label, *values = map(float, fields)
    except ValueError:
        typed = " ".join(fields)[:80]
        cause = "has commas; use decimal points, with spaces between" if "," in typed else "is not all numbers; use"
        raise DatasetError(f"{typed!r} {cause} the five numbers 'class cx cy w h'") from None
    if len(values) < 4 or len(values) % 2:
        raise DatasetError(f"has {len(fields)} numbers; use 'class cx cy w h', or a class and a polygon's points")
    if not (label.is_integer() and math.isfinite(sum(values))):
        raise DatasetError("needs a whole class number and finite coordinates; correct the line")
    if len(values) % 3 == 1 and {2} <= set(values[6::3]) <= {0, 1, 2}:
        raise DatasetError("holds keypoints after its box; export the dataset with boxes alone")
    if max(values) > _LARGEST_FRACTION:
        raise DatasetError(f"{max(values):g} looks like pixels; divide by the image's width and height")
    if len(values) > 4:
        xs, ys = values[::2], values[1::2]
        return Row(number, int(label), min(xs), min(ys), max(xs), max(ys))
    x, y, width, height = values
    return Row(number, int(label), x - width / 2, y - height / 2, x + width / 2, y + height / 2)
