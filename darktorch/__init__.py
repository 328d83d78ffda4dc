"""Darknet and YOLOv5 detectors in PyTorch: load, train, score, run and export."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from darktorch.errors import DarktorchError
    from darktorch.inference.detections import Detections
    from darktorch.inference.detector import Detector
    from darktorch.model.darknet import Darknet
    from darktorch.weights.darknet_file import load_darknet_weights, save_weights
    from darktorch.workflows.evaluate import evaluate
    from darktorch.workflows.export import export
    from darktorch.workflows.train import train

__version__ = "0.1.0"
__all__ = [
    "Darknet",
    "DarktorchError",
    "Detections",
    "Detector",
    "evaluate",
    "export",
    "load_darknet_weights",
    "save_weights",
    "train",
]

# Names load on first use, because importing torch takes seconds and `--help` should not.
_HOMES = {
    "Darknet": "model.darknet",
    "DarktorchError": "errors",
    "Detections": "inference.detections",
    "Detector": "inference.detector",
    "evaluate": "workflows.evaluate",
    "export": "workflows.export",
    "load_darknet_weights": "weights.darknet_file",
    "save_weights": "weights.darknet_file",
    "train": "workflows.train",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'darktorch' has no attribute '{name}'")
    return getattr(importlib.import_module(f"darktorch.{_HOMES[name]}"), name)
