"""A dataset's folder, recognised by what it holds."""

import os
from collections import defaultdict
from collections.abc import Sequence

from darktorch.data.disk import Disk, Folder
from darktorch.data.formats import coco, darknet_data, dataset_yaml, voc, yolo_labels
from darktorch.data.formats.sources import SourceReader
from darktorch.data.formats.splits import split_key, split_named
from darktorch.data.images import IMAGE_SUFFIXES
from darktorch.data.records import Contents, Problems
from darktorch.errors import DatasetError
from darktorch.names import read_names

_FORMAT_NAMES = {voc: "Pascal VOC XML", yolo_labels: "Darknet labels"}
_NAMES_FILES = ("classes.txt", "_classes.txt", "labels.txt", "_darknet.labels")


def read(path: str, disk: Disk, problems: Problems) -> Contents:
    """Formats are tried from the one that says the most: a dataset file, COCO, VOC, then plain labels."""
    top = disk.folder(path)
    yamls = [file for file in top.all_files((".yaml", ".yml")) if dataset_yaml.describes_dataset(file, disk)]
    for module, files in ((dataset_yaml, yamls), (darknet_data, top.all_files(".data"))):
        if len(files) > 1:
            raise DatasetError(f"{path}: holds several datasets, {' and '.join(files)}; give --data one of them")
        if files:
            described: Contents = module.read(files[0], disk, problems)
            described.remarks.append(f"Read as {described.format}, from {files[0]}")
            return described

    folders = list(disk.walk(path))
    contents = Contents("COCO JSON")
    reader = SourceReader(contents, path, disk, problems, label_formats=(voc, yolo_labels))
    images = {folder.path: found for folder in folders if (found := folder.all_files(IMAGE_SUFFIXES))}
    every_image = [image for found in images.values() for image in found]
    instances = [
        file for folder in folders for file in folder.all_files(".json") if coco.looks_like_instances(file, disk)
    ]
    formats = ["COCO JSON"] * bool(instances) + [_FORMAT_NAMES[module] for module in reader.label_formats(every_image)]
    if len(formats) > 1:
        contents.remarks.append(f"{path} holds {' and '.join(formats)}; {formats[0]} was used")
    if instances:
        _add_instances(reader, path, instances)
    elif not images:
        raise DatasetError(f"{path}: holds no images and no dataset file; check --data")
    else:
        contents.format = formats[0] if formats else _FORMAT_NAMES[yolo_labels]
        contents.names = _find_names(folders, disk)
        lists = {split: file for file in top.all_files(".txt") if (split := split_key(_stem(file)))}
        for split, file in (voc.image_sets(path, disk) or lists).items():
            reader.add(split, file)
        if not contents.splits:
            _add_folders(reader, path, images, labelled=bool(formats))
    return contents


def _stem(path: str) -> str:
    return os.path.splitext(os.path.basename(path))[0]


def _add_instances(reader: SourceReader, root: str, files: Sequence[str]) -> None:
    by_split = defaultdict(list)
    for file in files:
        by_split[split_named(os.path.relpath(file, root))].append(file)
    if len(by_split) > 1 and (unnamed := by_split.pop(None, None)):
        reader.contents.remarks.append(f"Left out, since their names say no split: {', '.join(unnamed)}")
    for split, found in by_split.items():
        if len(found) > 1:
            raise DatasetError(f"{root}: holds both {' and '.join(found)}; give --data one, or a YAML that lists them")
        reader.add(split or "train", found[0])


def _add_folders(reader: SourceReader, root: str, images: dict[str, list[str]], labelled: bool) -> None:
    by_split = defaultdict(list)
    for folder, found in images.items():
        # Such a folder is more often masks, results or unlabelled photographs than backgrounds.
        if labelled and not reader.label_format(found):
            reader.contents.remarks.append(f"{folder} is left out, since none of its images has a label file")
        else:
            by_split[split_named(os.path.relpath(folder, root)) or "train"] += found
    for split, found in by_split.items():
        reader.add_images(split, found)


def _find_names(folders: Sequence[Folder], disk: Disk) -> tuple[str, ...] | None:
    files = [
        file for folder in folders for file in (*folder.all_files(".names"), *map(folder.file, _NAMES_FILES)) if file
    ]
    versions = {read_names(disk.watch(file)): file for file in files}
    if len(versions) > 1:
        raise DatasetError(f"{' and '.join(versions.values())} name different classes; keep the right one")
    return next(iter(versions), None)
