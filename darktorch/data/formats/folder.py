"""A dataset's folder, recognised by what it holds."""

import os
from collections import defaultdict
from collections.abc import Sequence
from types import ModuleType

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
    described = _descriptions(top, disk)
    if len(described) > 1:
        raise _several(path, [file for _, file in described])
    if described:
        module, file = described[0]
        whole: Contents = module.read(file, disk, problems)
        whole.remarks.append(f"Read as {whole.format}, from {file}")
        return whole

    folders = [folder for folder in disk.walk(path) if not folder.path.startswith(os.path.join(path, "runs", ""))]
    # An archive is often unpacked one folder down.
    roots = [folder.path for folder in folders if folder.subfolder("ImageSets") or _descriptions(folder, disk)]
    if len(roots) > 1 and path not in roots:
        raise _several(path, roots)
    if roots and path not in roots:
        inner = read(roots[0], disk, problems)
        inner.remarks.append(f"The dataset is in {roots[0]}")
        return inner

    contents = Contents("COCO JSON")
    reader = SourceReader(contents, path, disk, problems, label_formats=(voc, yolo_labels))
    images = {folder.path: found for folder in folders if (found := folder.all_files(IMAGE_SUFFIXES))}
    every_image = [image for found in images.values() for image in found]
    instances = [
        file for folder in folders for file in folder.all_files(".json") if coco.looks_like_instances(file, disk)
    ]
    modules = reader.label_formats(every_image)
    formats = ["COCO JSON"] * bool(instances) + [_FORMAT_NAMES[module] for module in modules]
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
            _add_folders(reader, path, images, modules[0] if modules else None)
    return contents


def _descriptions(folder: Folder, disk: Disk) -> list[tuple[ModuleType, str]]:
    yamls = [file for file in folder.all_files((".yaml", ".yml")) if dataset_yaml.describes_dataset(file, disk)]
    return [(dataset_yaml, file) for file in yamls] or [(darknet_data, file) for file in folder.all_files(".data")]


def _several(path: str, found: Sequence[str]) -> DatasetError:
    return DatasetError(f"{path}: holds both {' and '.join(found[:5])}; give --data one, or a YAML that lists them")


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
            raise _several(root, found)
        reader.add(split or "train", found[0])


def _add_folders(reader: SourceReader, root: str, images: dict[str, list[str]], module: ModuleType | None) -> None:
    by_split: dict[str | None, list[str]] = defaultdict(list)
    claimed: set[str] = set()
    for folder in sorted(images, key=lambda folder: "images" not in os.path.relpath(folder, root).lower()):
        # A folder with no labels of its own is more often masks, results or new photographs than backgrounds.
        own = reader.label_files(images[folder], module) - claimed if module else set()
        if module and not own:
            reader.contents.remarks.append(f"{folder} is left out, since its images have no label files of their own")
        else:
            claimed |= own
            by_split[split_named(os.path.relpath(folder, root))] += images[folder]
    if unnamed := by_split.pop(None, None):
        if by_split:
            reader.contents.remarks.append(
                f"{len(unnamed):,} images such as {unnamed[0]} are in no split, and go to train"
            )
        by_split["train"] += unnamed
    for split, found in by_split.items():
        reader.add_found(str(split), found)


def _find_names(folders: Sequence[Folder], disk: Disk) -> tuple[str, ...] | None:
    files = [
        file for folder in folders for file in (*folder.all_files(".names"), *map(folder.file, _NAMES_FILES)) if file
    ]
    versions = {read_names(disk.watch(file)): file for file in files}
    if len(versions) > 1:
        raise DatasetError(f"{' and '.join(versions.values())} name different classes; keep the right one")
    return next(iter(versions), None)
