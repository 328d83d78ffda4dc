"""Whole-process time and memory on small and large inputs, which are generated here."""

import argparse
import io
import os
import sys
import tempfile
from pathlib import Path

import cv2
import numpy as np
from harness import hardware, read_results, timed
from PIL import Image

from darktorch.data.demo import draw_image, write_demo_dataset
from darktorch.tables import format_table

COCO_IMAGES, COCO_BOXES = 118_000, 860_000
OPEN = "import sys; from darktorch.data.load import load_dataset; load_dataset(sys.argv[1])"


def measure(label, folder, *arguments):
    timing = timed(
        [sys.executable, *arguments], folder / "log", env={**os.environ, "DARKTORCH_CACHE": str(folder / "cache")}
    )
    return label, timing.seconds, timing.peak_memory >> 20 or None


def datasets(folder, options):
    rng, picture = np.random.default_rng(0), io.BytesIO()
    Image.new("RGB", (640, 480)).save(picture, "JPEG")
    for images in (COCO_IMAGES // 10, COCO_IMAGES):
        root = folder / str(images)
        for part in ("images", "labels"):
            (root / part).mkdir(parents=True)
        for number, count in enumerate(rng.poisson(COCO_BOXES / COCO_IMAGES, images)):
            (root / "images" / f"{number}.jpg").write_bytes(picture.getvalue() + str(number).encode() + b"\xff\xd9")
            boxes = rng.uniform([0.2, 0.2, 0.01, 0.01], [0.8, 0.8, 0.4, 0.4], (count, 4)).tolist()
            lines = ("{} {:.6f} {:.6f} {:.6f} {:.6f}\n".format((number + n) % 80, *box) for n, box in enumerate(boxes))
            (root / "labels" / f"{number}.txt").write_text("".join(lines))
        yield measure(
            f"check, {images:,} images", folder, "-m", "darktorch", "check", "--data", root, "--output", folder / "out"
        )
        yield measure(f"reopen, {images:,} images", folder, "-c", OPEN, root)


def photographs(folder, options):
    for name, size in (("small copies", (320, 240)), ("12 megapixels", (4000, 3000))):
        data = write_demo_dataset(folder / name, train=64, valid=4)
        for path in (folder / name / "images").iterdir():
            Image.open(path).resize(size).save(path)
        run = folder / name / "run"
        flags = ["--data", data, "--cfg", "demo", "--img-size", 320, "--epochs", 4, "--notest", "--output", run]
        yield measure(f"train 4 epochs, {name}", folder, "-m", "darktorch", "train", *flags)
        yield f"  its third epoch, {name}", 64 / float(read_results(run / "results.csv")[2]["images_per_second"]), None


def detection(folder, options):
    rng = np.random.default_rng(0)
    frames = [cv2.resize(draw_image(rng)[0], (640, 480)) for _ in range(50)]
    (folder / "many").mkdir()
    for number in range(1000):
        cv2.imwrite(str(folder / "many" / f"{number}.jpg"), frames[number % 50])
    cv2.imwrite(str(folder / "4k.jpg"), cv2.resize(frames[0], (3840, 2160)))
    for length in (200, 2000):
        writer = cv2.VideoWriter(str(folder / f"{length}.mp4"), cv2.VideoWriter.fourcc(*"mp4v"), 30, (640, 480))
        for number in range(length):
            writer.write(frames[number // 10 % 50])
        writer.release()
    yield measure("detect --help", folder, "-m", "darktorch", "detect", "--help")
    sources = {
        "one image": "many/0.jpg",
        "a 4K image": "4k.jpg",
        "1,000 images": "many",
        "200 frames": "200.mp4",
        "2,000 frames": "2000.mp4",
    }
    for label, source in sources.items():
        flags = ["--weights", options.weights, "--source", folder / source, "--output", folder / "out"]
        yield measure(f"detect, {label}", folder, "-m", "darktorch", "detect", *flags)
    script = "import sys, darktorch; darktorch.Detector(sys.argv[1])(sys.argv[2:])"
    for label, paths in (
        ("one image", ["many/0.jpg"]),
        ("a 4K image", ["4k.jpg"]),
        ("1,000 images", list(folder.glob("many/*"))),
    ):
        yield measure(f"Detector, {label}", folder, "-c", script, options.weights, *(folder / path for path in paths))


def main():
    parts = {part.__name__: part for part in (datasets, photographs, detection)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--weights", default="yolov3-tiny.weights", help="for detection")
    options = parser.parse_args()
    print(hardware())
    for name in options.parts:
        with tempfile.TemporaryDirectory() as folder:
            print(format_table((name, "seconds", "peak MiB"), list(parts[name](Path(folder), options))), flush=True)


if __name__ == "__main__":
    main()
