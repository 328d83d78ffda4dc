"""What `--source` stands for: images, videos, cameras and streams, each with a name of its own for its results."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from darktorch.data.disk import Disk, Locator
from darktorch.data.images import IMAGE_SUFFIXES
from darktorch.errors import MediaError

VIDEO_SUFFIXES = tuple(".mp4 .m4v .mov .avi .mkv .webm .mpg .mpeg .wmv .flv .ts".split())
_URL = re.compile(r"(rtsps?|rtmps?|https?|udp|tcp|srt)://", re.IGNORECASE)


class Source(NamedTuple):
    kind: Literal["image", "video", "live"]
    location: str
    stem: str  # of its results, and unlike any other source's

    @property
    def shown(self) -> str:
        """A stream's password and query stay out of messages and results."""
        return re.sub(r"(?<=://).*@|\?.*", "", self.location) if self.kind == "live" else self.location


def find_sources(typed: Sequence[str]) -> list[Source]:
    disk, sources = Disk(), []
    uses: dict[str, int] = {}
    for location in dict.fromkeys(found for text in typed for found in _expand(text, disk)):
        if _is_live(location):
            source = Source("live", location, f"camera{location}" if location.isdecimal() else "stream")
        else:
            source = Source(
                "video" if location.lower().endswith(VIDEO_SUFFIXES) else "image", location, Path(location).stem
            )
        stem = source.stem
        while stem.lower() in uses:  # some file systems ignore case
            uses[source.stem.lower()] += 1
            stem = f"{source.stem}-{uses[source.stem.lower()]}"
        uses[stem.lower()] = 1
        sources.append(source._replace(stem=stem))
    return sources


def _is_live(text: str) -> bool:
    return bool(_URL.match(text)) or (text.isdecimal() and not os.path.exists(text))


def _expand(text: str, disk: Disk) -> list[str]:
    path = os.path.abspath(os.path.expanduser(text))
    media = IMAGE_SUFFIXES + VIDEO_SUFFIXES
    if _is_live(text):
        return [text]
    if os.path.isfile(path):
        found = list(_listed(path, disk)) if path.lower().endswith(".txt") else [path]
    elif os.path.isdir(path):
        # Subfolders only where the folder itself has nothing, since they may hold earlier results.
        found = disk.folder(path).all_files(media) or [
            file for folder in disk.walk(path) for file in folder.all_files(media)
        ]
    else:
        found = sorted(match for match in glob.glob(path, recursive=True) if match.lower().endswith(media))
    if not found:
        raise MediaError(f"{text}: no image or video is there; check --source")
    return found


def _listed(list_file: str, disk: Disk) -> Iterator[str]:
    """An entry that is not found is kept, to be named along with the unreadable files."""
    locator = Locator(disk, [os.path.dirname(list_file)])
    for line in map(str.strip, disk.text(list_file, limit=1 << 30).split("\n")):
        if line and not line.startswith("#"):
            yield line if _is_live(line) else locator.find(line) or line
