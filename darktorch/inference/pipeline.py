"""Scaled images in, detections out: the path that testing, validation and detection all share."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from darktorch.data.images import Pixels
from darktorch.inference.detections import Detections
from darktorch.inference.engine import Engine
from darktorch.inference.nms import Suppression, suppress
from darktorch.prefetch import in_batches, prefetch

_PIXELS_PER_BATCH = {"cpu": 16 * 320 * 320, "cuda": 32 * 640 * 640}  # larger batches are no faster


class Prepared(NamedTuple):
    scaled: Pixels  # at `Fit.scaled_hw`
    size_hw: tuple[int, int]  # of the original
    path: str | None = None
    original: Pixels | None = None  # BGR


@dataclass(frozen=True)
class Pipeline:
    engine: Engine
    rule: Suppression
    augment: bool = False
    clip: bool = True
    chosen_batch_size: int | None = None

    @property
    def batch_size(self) -> int:
        height, width = self.engine.fit.size_hw
        budget = _PIXELS_PER_BATCH.get(self.engine.device.type, _PIXELS_PER_BATCH["cpu"])
        return self.chosen_batch_size or min(max(budget // (height * width), 1), 64)

    def stream(self, images: Iterable[Prepared]) -> Iterator[Detections]:
        for batch in in_batches(images, self.batch_size):
            yield from self.run(batch)

    @torch.inference_mode()
    def run(self, images: Sequence[Prepared]) -> list[Detections]:
        fit = self.engine.fit
        shape = (len(images), *fit.size_hw, fit.channels)
        pixels = torch.empty(shape, dtype=torch.uint8, pin_memory=self.engine.device.type == "cuda")
        for image, canvas in zip(images, pixels.numpy(), strict=True):
            fit.place(image.scaled, canvas)
        decoded = self.engine(pixels, self.augment)
        # NMS uses one core, and at the low thresholds of scoring it is a third of the work.
        threads = torch.get_num_threads() if decoded.is_cpu and len(images) > 1 and self.rule.conf_thres < 0.01 else 0
        return list(prefetch(lambda pair: self._finish(*pair), zip(decoded, images, strict=True), threads, len(images)))

    def _finish(self, rows: torch.Tensor, image: Prepared) -> Detections:
        scaled_height, scaled_width = image.scaled.shape[:2]
        boxes, scores, labels = (
            part.cpu().numpy() for part in suppress(rows, self.rule, (scaled_width, scaled_height))
        )
        top, left = self.engine.fit.corner_yx((scaled_height, scaled_width))
        extent = np.array(image.size_hw[::-1] * 2)
        boxes = (boxes - (left, top) * 2) * extent / ((scaled_width, scaled_height) * 2)
        boxes = (boxes.clip(0, extent) if self.clip else boxes).astype(np.float32)
        return Detections(boxes, scores, labels, image.size_hw, self.engine.names, image.path, image.original)
