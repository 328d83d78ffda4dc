"""Opening a `.pt` file without running anything in it."""

import pickle
import re
import warnings
from typing import Any

import torch

from darktorch.errors import WeightsError
from darktorch.files import PathLike, failed_download


class StandIn:
    """Takes the place of a pickled object: it keeps the attributes, and does nothing."""

    def __init__(self, *arguments: object) -> None:
        self.state: dict[str, Any] = {}

    def __setstate__(self, state: object) -> None:
        self.state = state if isinstance(state, dict) else {}


_YOLOV5_CLASSES = {
    "models.yolo": "Model DetectionModel Detect",
    "models.common": """Conv DWConv Focus Bottleneck BottleneckCSP C3 C3Ghost GhostConv GhostBottleneck SPP SPPF
        Concat""",
}
_STOOD_IN_FOR = {
    **_YOLOV5_CLASSES,
    **{f"yolov5.{module}": names for module, names in _YOLOV5_CLASSES.items()},
    "torch.nn.modules.activation": "SiLU LeakyReLU ReLU ReLU6 Mish ELU Tanh Sigmoid Hardswish",
    "torch.nn.modules.batchnorm": "BatchNorm2d SyncBatchNorm",
    "torch.nn.modules.container": "Sequential ModuleList",
    "torch.nn.modules.conv": "Conv2d",
    "torch.nn.modules.linear": "Identity",
    "torch.nn.modules.padding": "ZeroPad2d",
    "torch.nn.modules.pooling": "MaxPool2d",
    "torch.nn.modules.upsampling": "Upsample",
    "numpy": "ndarray dtype",
    "numpy.core.multiarray": "scalar _reconstruct",
    "numpy._core.multiarray": "scalar _reconstruct",
    "pathlib": "PosixPath WindowsPath",
    "pathlib._local": "PosixPath WindowsPath",
    "argparse": "Namespace",
}
_STAND_INS: list[Any] = [
    (type(name, (StandIn,), {}), f"{module}.{name}")
    for module, names in _STOOD_IN_FOR.items()
    for name in names.split()
]


def load_inert(path: PathLike) -> Any:
    with open(path, "rb") as file:
        if problem := failed_download(file.read(200)):
            raise WeightsError(f"{path}: {problem}")
        file.seek(0)
        try:
            with torch.serialization.safe_globals(_STAND_INS), warnings.catch_warnings():
                warnings.simplefilter("ignore")  # about pickle protocols, which the user cannot act on
                return torch.load(file, map_location="cpu", weights_only=True)
        except Exception as cause:  # a damaged pickle can fail in any way at all
            needed = isinstance(cause, pickle.UnpicklingError) and re.search(r"GLOBAL (\S+)", str(cause))
            if needed:
                raise WeightsError(
                    f"{path}: needs {needed[1]}, and nothing in a checkpoint is ever run; "
                    "use a detector from darktorch, ultralytics/yolov3 or YOLOv5 that has only the supported blocks"
                ) from None
            raise WeightsError(f"{path}: is cut off, damaged or not a PyTorch checkpoint; fetch it again") from None
