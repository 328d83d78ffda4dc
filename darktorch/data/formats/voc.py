"""Pascal VOC: one XML file per image, and optional lists of image names in ImageSets."""

import math
import os
from xml.etree import ElementTree

from darktorch.data.disk import Disk, LabelFinder
from darktorch.data.images import IMAGE_SUFFIXES
from darktorch.data.records import Problems, Row, Sample
from darktorch.errors import DatasetError
from darktorch.files import MEGABYTE

_LARGEST_FILE = 16 * MEGABYTE
_SET_NAMES = {"train": ("train", "trainval"), "valid": ("val", "valid", "validation"), "test": ("test",)}


def label_finder(disk: Disk) -> LabelFinder:
    return LabelFinder(disk, ".xml", ["annotations", "labels"])


def read_sample(image: str, label_file: str, disk: Disk, problems: Problems) -> Sample:
    root = _parse(disk.watch(label_file))
    rows = []
    for number, element in enumerate(root.findall("object"), start=1):
        name, box = (element.findtext("name") or "").strip(), element.find("bndbox")
        corners = [_number(box, tag) for tag in ("xmin", "ymin", "xmax", "ymax")]
        if name and math.isfinite(sum(corners)):
            x1, y1, x2, y2 = corners
            difficult = (element.findtext("difficult") or "").strip().lower() in ("1", "true")
            rows.append(Row(f"object {number}", name, x1, y1, x2, y2, difficult))
        else:
            needs = "needs a <name>, and a <bndbox> with xmin, ymin, xmax and ymax as numbers with decimal points"
            problems.error("malformed labels", f"{label_file}: object {number} {needs}; correct it")
    height, width = _number(root.find("size"), "height"), _number(root.find("size"), "width")
    return Sample(image, label_file, rows, (height, width) if height > 1 and width > 1 else None)


def _parse(path: str) -> ElementTree.Element:
    with open(path, "rb") as file:
        content = file.read(_LARGEST_FILE + 1)
    if len(content) > _LARGEST_FILE:
        raise DatasetError(f"{path}: is over the limit of {_LARGEST_FILE // MEGABYTE} MB for one image's labels")
    if b"<!ENTITY" in content.replace(b"\0", b""):
        raise DatasetError(f"{path}: declares XML entities, which are never expanded; remove its DOCTYPE")
    try:
        root = ElementTree.fromstring(content.lstrip())
    except (ElementTree.ParseError, ValueError, LookupError) as cause:
        line = getattr(cause, "position", [1])[0]
        raise DatasetError(
            f"{path}:{line}: is not well-formed XML ({cause}); correct it, and save it as UTF-8"
        ) from None
    if root.tag != "annotation":
        raise DatasetError(f"{path}: starts with <{root.tag[:60]}>, not Pascal VOC's <annotation>; export it as VOC")
    return root


def _number(parent: ElementTree.Element | None, tag: str) -> float:
    try:
        return math.nan if parent is None else float(parent.findtext(tag) or "")
    except ValueError:
        return math.nan


def image_sets(root: str, disk: Disk) -> dict[str, str]:
    """The list file of each split."""
    sets = disk.folder(root).subfolder("ImageSets")
    if not sets:
        return {}
    folder = disk.folder(disk.folder(sets).subfolder("Main") or sets)
    files = {split: [folder.file(f"{name}.txt") for name in names] for split, names in _SET_NAMES.items()}
    return {split: next(filter(None, paths)) for split, paths in files.items() if any(paths)}


def set_root(list_file: str) -> str | None:
    """The dataset's folder, if `list_file` is one of its ImageSets."""
    parts = list_file.split(os.sep)
    level = next((level for level in (-2, -3) if len(parts) > 3 and parts[level].lower() == "imagesets"), None)
    return os.sep.join(parts[:level]) if level else None


def find_image(root: str, name: str, disk: Disk) -> str | None:
    top = disk.folder(root)
    parent, _, stem = name.replace("\\", "/").rpartition("/")
    folder = disk.folder(
        os.path.normpath(os.path.join(top.subfolder("JPEGImages") or top.subfolder("images") or root, parent))
    )
    return next(filter(None, (folder.file(stem + suffix) for suffix in (*IMAGE_SUFFIXES, ""))), None)
