"""The demo dataset: shapes on cluttered backgrounds, written in Darknet's layout as an example of it."""

from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from darktorch.data.images import Pixels

NAMES = ("circle", "square", "triangle", "star", "cross")
SIDE = 160
_MOST_HIDDEN = 0.3  # of a shape's box, by another's


def _ring(radii: list[float], repeats: int) -> NDArray[np.float64]:
    angles = np.linspace(0, 2 * np.pi, len(radii) * repeats, endpoint=False)
    return np.column_stack([np.sin(angles), -np.cos(angles)]) * np.tile(radii, repeats)[:, None]


def _outlines() -> list[NDArray[np.float64]]:
    arm = np.array([[-0.3, -1], [0.3, -1], [0.3, -0.3]])
    quarter_turn = np.array([[0, 1], [-1, 0]])
    cross = np.concatenate([arm @ np.linalg.matrix_power(quarter_turn, turns) for turns in range(4)])
    return [_ring([1], 32), _ring([1], 4), _ring([1], 3), _ring([1, 0.42], 5), cross]


def draw_image(rng: np.random.Generator) -> tuple[Pixels, list[str]]:
    """An image and the lines of its label file."""
    blotches = cv2.resize(rng.integers(30, 150, (5, 5, 3), dtype=np.uint8), (SIDE, SIDE), interpolation=cv2.INTER_CUBIC)
    image = np.asarray(blotches, np.uint8)
    for start, end in rng.integers(SIDE, size=(12, 2, 2)).tolist():
        cv2.line(image, start, end, rng.integers(0, 200, 3).tolist(), int(rng.integers(1, 3)), cv2.LINE_AA)
    outlines, lines = _outlines(), []
    taken: list[tuple[NDArray[np.float64], NDArray[np.float64]]] = []
    for label in rng.integers(len(NAMES), size=rng.integers(2, 8)):
        radius, angle = np.exp(rng.uniform(np.log(10), np.log(38))), rng.uniform(0, 2 * np.pi)
        turn = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
        points = outlines[label] @ turn * radius + rng.uniform(radius + 2, SIDE - radius - 2, 2)
        low, high = points.min(0), points.max(0)
        shared = [(np.minimum(high, b) - np.maximum(low, a)).clip(0).prod() / (b - a).prod() for a, b in taken]
        if max(shared, default=0) > _MOST_HIDDEN:
            continue
        taken.append((low, high))
        colour = rng.permutation([255, int(rng.integers(60, 256)), int(rng.integers(0, 256))]).tolist()
        cv2.fillPoly(image, [((points - 0.5) * 16).round().astype(np.int32)], colour, cv2.LINE_AA, shift=4)
        lines.append(" ".join([str(label), *(f"{value / SIDE:.5f}" for value in (*(low + high) / 2, *(high - low)))]))
    return image, lines


def write_demo_dataset(folder: Path, train: int = 800, valid: int = 100, seed: int = 0) -> Path:
    """Returns the `.data` file."""
    rng = np.random.default_rng(seed)
    for part in ("images", "labels"):
        (folder / part).mkdir(parents=True)
    for split, count in (("train", train), ("valid", valid)):
        stems = [f"{split}_{number:04}" for number in range(count)]
        for stem in stems:
            image, lines = draw_image(rng)
            Image.fromarray(image).save(folder / "images" / f"{stem}.jpg", quality=92)
            (folder / "labels" / f"{stem}.txt").write_text("\n".join(lines) + "\n")
        (folder / f"{split}.txt").write_text("".join(f"images/{stem}.jpg\n" for stem in stems))
    (folder / "shapes.names").write_text("\n".join(NAMES) + "\n")
    data = folder / "shapes.data"
    data.write_text(f"classes = {len(NAMES)}\ntrain = train.txt\nvalid = valid.txt\nnames = shapes.names\n")
    return data
