"""The GPU tests, inference latency, and the training race against YOLOv5 at 640, in one command."""

import os
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

import numpy as np
import torch
from harness import hardware, race_parser
from throughput import race_training

from darktorch import Darknet, Detector, save_weights
from darktorch.tables import format_table


def seconds_per_call(function, calls=30):
    times = []
    for _ in range(calls):
        start = time.perf_counter()
        function()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return median(times)


def peak_tflops():
    matrix = torch.randn(8192, 8192, dtype=torch.bfloat16, device="cuda")
    return 2 * 8192**3 / seconds_per_call(lambda: matrix @ matrix) / 1e12


def latency(model, options):
    """From BGR arrays to boxes, with untrained weights, so that NMS has next to nothing to do."""
    weights = options.output / f"{model}.weights"
    save_weights(Darknet(model), weights)
    detector = Detector(weights, model, img_size=options.img_size, device=options.device)
    images = np.random.default_rng(0).integers(0, 256, (32, 480, 640, 3), dtype=np.uint8)
    return model, *(1000 * seconds_per_call(lambda batch=batch: detector(batch)) for batch in (images[0], images))


def main():
    if not torch.cuda.is_available():
        sys.exit("There is no CUDA GPU here, so nothing was tested or measured.")
    parser = race_parser(__doc__)
    parser.add_argument("--models", nargs="*", default=["yolov5s:32", "yolov3-spp:32"])
    parser.set_defaults(img_size=640, device="0", repeats=3, epochs=5, compile=True)
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    if not os.environ.get("DARKTORCH_TEST_DATA"):
        print("DARKTORCH_TEST_DATA is not set, so the fine-tunes in each precision are not tested.")
    tests = subprocess.run([sys.executable, "-m", "pytest", "-q", Path(__file__).parent.parent / "tests/test_gpu.py"])
    print(f"{hardware(options.device)}; {peak_tflops():.0f} TFLOP/s in a bf16 matrix product")
    rows = [latency(entry.partition(":")[0], options) for entry in options.models]
    print(format_table(("model", "ms, batch 1", "ms, batch 32"), rows), flush=True)
    torch.cuda.empty_cache()
    race_training(options)
    sys.exit(tests.returncode)


if __name__ == "__main__":
    main()
