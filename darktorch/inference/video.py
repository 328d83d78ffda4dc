"""Reading and writing video, a frame at a time."""

import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cv2

from darktorch.errors import MediaError
from darktorch.inference.sources import Source
from darktorch.prefetch import prefetch

_USUAL_RATE = 30.0
_LEAST_READ = 0.8  # of the frames that a file declares, which for some formats is an estimate


class VideoReader:
    def __init__(self, source: Source) -> None:
        self.source, self._read = source, 0
        self._capture = cv2.VideoCapture(int(source.location) if source.location.isdecimal() else source.location)
        rate, count = self._capture.get(cv2.CAP_PROP_FPS), self._capture.get(cv2.CAP_PROP_FRAME_COUNT)
        self.rate = rate if 0 < rate < 1000 else _USUAL_RATE
        self.length = int(count) if math.isfinite(count) and count > 0 else None

    def require_whole(self) -> None:
        """For after the frames have been used, so that those before a fault are not lost."""
        if not self._read:
            raise MediaError(f"{self.source.shown}: gives no frames; check that it is there, and is a video")
        if self.source.kind == "video" and self._read < _LEAST_READ * (self.length or 0):
            raise MediaError(f"{self.source.shown}: is cut off or damaged after {self._read} of {self.length} frames")

    def frames(self, ahead: int) -> Iterator[Any]:
        """BGR frames, decoded on a thread."""
        reads = prefetch(lambda _: self._capture.read()[1], itertools.count(), threads=1, ahead=ahead)
        try:
            while (frame := next(reads)) is not None:
                self._read += 1
                yield frame
        finally:
            reads.close()
            self._capture.release()


class VideoWriter:
    """Opens its file at the first frame, which gives the size."""

    def __init__(self, path: Path, fourcc: str, rate: float) -> None:
        self._path, self._fourcc, self._rate = path, fourcc, rate
        self._writer: cv2.VideoWriter | None = None

    def write(self, frame: Any) -> None:
        if self._writer is None:
            codec = cv2.VideoWriter.fourcc(*self._fourcc.ljust(4)[:4])
            self._writer = cv2.VideoWriter(str(self._path.absolute()), codec, self._rate, frame.shape[1::-1])
            if not self._writer.isOpened():
                raise MediaError(
                    f"{self._path}: OpenCV cannot write it with the codec '{self._fourcc}'; try --fourcc mp4v"
                )
        self._writer.write(frame)

    def close(self) -> None:
        if self._writer is not None:
            self._writer.release()
