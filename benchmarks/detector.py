"""From an image in memory to boxes: `Detector` against the Darknet importer of OpenCV 4, in alternating rounds."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

ROUNDS, SECONDS_PER_ROUND = 9, 2


def opencv_detector(cfg, weights, side):
    import cv2

    model = cv2.dnn.DetectionModel(cv2.dnn.readNetFromDarknet(cfg, weights))
    model.setInputParams(1 / 255, (side, side), swapRB=True)
    return lambda image: model.detect(image, 0.25, 0.45)


def darktorch_detector(cfg, weights, side, **settings):
    from darktorch import Detector

    return Detector(weights, cfg, img_size=side, device="cpu", **settings)


def time_one(side_name, cfg, weights, image_path, side):
    """Runs in a process of its own, since the two sides need different OpenCVs."""
    import cv2

    start, image = time.perf_counter(), cv2.imread(image_path)
    if side_name == "OpenCV":
        detect = opencv_detector(cfg, weights, int(side))
    else:
        detect = darktorch_detector(cfg, weights, int(side), half=side_name == "--half")
    detect(image)
    first, times = time.perf_counter() - start, []
    while sum(times) < SECONDS_PER_ROUND:
        start = time.perf_counter()
        detect(image)
        times.append(time.perf_counter() - start)
    print(json.dumps([first, median(times) * 1000]))


def main():
    import torch
    from harness import hardware

    from darktorch import Darknet, save_weights
    from darktorch.graph.load import find_model_file
    from darktorch.hardware import native_half
    from darktorch.tables import format_table

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--opencv4", required=True, help="a folder made by: pip install --no-deps --target FOLDER ...")
    parser.add_argument("--image", required=True)
    parser.add_argument("--img-size", default="416")
    parser.add_argument("models", nargs="+", help="CFG=WEIGHTS, or CFG alone for random weights, which take as long")
    options = parser.parse_args()
    sides = {"OpenCV": {"PYTHONPATH": options.opencv4}, "darktorch": {}}
    if native_half(torch.device("cpu")):
        sides["--half"] = {}
    rows = []
    for entry in options.models:
        name, _, weights = entry.partition("=")
        with tempfile.TemporaryDirectory() as scratch:
            if not weights:
                weights = Path(scratch, "random.weights")
                save_weights(Darknet(name), weights)
            results = {side: [] for side in sides}
            for _ in range(ROUNDS):
                for side, environment in sides.items():
                    task = [side, find_model_file(name), weights, options.image, options.img_size]
                    command = [sys.executable, __file__, "--one", *task]
                    said = subprocess.check_output(command, env={**os.environ, **environment})
                    results[side].append(json.loads(said))
        figures = {side: [median(column) for column in zip(*rounds, strict=True)] for side, rounds in results.items()}
        rows += [(name, side, first, each, figures["OpenCV"][1] / each) for side, (first, each) in figures.items()]
    print(hardware())
    print(format_table(("model", "side", "seconds to the first result", "ms per image", "ratio"), rows))


if __name__ == "__main__":
    time_one(*sys.argv[2:]) if sys.argv[1:2] == ["--one"] else main()
