import signal
import sys
from typing import Any

from darktorch.settings import DetectSettings
from darktorch.workflows.detect import detect


def run(given: dict[str, Any]) -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a video is closed and plays
    result = detect(DetectSettings(**given))
    for failure in result.failures:
        print(f"error: {failure}", file=sys.stderr)
    print(f"Found {result.detections:,} objects in {result.images:,} images. Results: {result.folder}")
    return int(bool(result.failures))
