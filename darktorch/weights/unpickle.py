"""Opening a `.pt` file without running anything in it."""

import pickle
import re
import warnings
from collections import OrderedDict
from typing import IO, Any

import numpy as np
import torch

from darktorch.errors import WeightsError
from darktorch.files import PathLike, failed_download


class StandIn:
    """Takes the place of a pickled object: it keeps the attributes, and does nothing."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments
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
_STAND_INS = {
    f"{module}.{name}": type(name, (StandIn,), {}) for module, names in _STOOD_IN_FOR.items() for name in names.split()
}
_STORAGES = {"FloatStorage": "<f4", "HalfStorage": "<f2", "DoubleStorage": "<f8", "LongStorage": "<i8"}


def load_inert(path: PathLike) -> Any:
    with open(path, "rb") as file:
        start = file.read(200)
        if problem := failed_download(start):
            raise WeightsError(f"{path}: {problem}")
        file.seek(0)
        try:
            return _load_archive(file) if start.startswith(b"PK") else _load_legacy(file)
        except Exception as cause:  # a damaged pickle can fail in any way at all
            needed = isinstance(cause, pickle.UnpicklingError) and re.search(r"GLOBAL (\S+)", str(cause))
            if needed:
                raise WeightsError(
                    f"{path}: needs {needed[1]}, and nothing in a checkpoint is ever run; "
                    "use a detector from darktorch, ultralytics/yolov3 or YOLOv5 that has only the supported blocks"
                ) from None
            raise WeightsError(f"{path}: is cut off, damaged or not a PyTorch checkpoint; fetch it again") from None


def _load_archive(file: IO[bytes]) -> Any:
    allowed: list[Any] = [(stand_in, name) for name, stand_in in _STAND_INS.items()]
    with torch.serialization.safe_globals(allowed), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about pickle protocols, which the user cannot act on
        return torch.load(file, map_location="cpu", weights_only=True)


class _TensorPlan(StandIn):
    """Its arguments are a storage's id, then the offset, the shape and the strides."""


class _LegacyUnpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self.dtypes: dict[str, str] = {}

    def find_class(self, module: str, name: str) -> Any:
        known = {
            **_STAND_INS,
            **{f"torch.{storage}": dtype for storage, dtype in _STORAGES.items()},
            "collections.OrderedDict": OrderedDict,
            "torch._utils._rebuild_tensor_v2": _TensorPlan,
            "_codecs.encode": StandIn,
        }
        if f"{module}.{name}" not in known:
            raise pickle.UnpicklingError(f"GLOBAL {module}.{name}")
        return known[f"{module}.{name}"]

    def persistent_load(self, description: Any) -> str:
        _, dtype, key, *_ = description
        self.dtypes[key] = dtype
        return str(key)


def _load_legacy(file: IO[bytes]) -> Any:
    """The format before torch 1.6, which the classic port wrote and which torch no longer reads safely.

    It is five pickles, of which the fourth is the content and the fifth lists the storages that follow.
    """
    readers = [_LegacyUnpickler(file) for _ in range(5)]
    *_, content, keys = (reader.load() for reader in readers)
    storages = {}
    for key in keys:
        dtype = np.dtype(readers[3].dtypes[key])
        size = int.from_bytes(file.read(8), "little") * dtype.itemsize
        storages[key] = torch.from_numpy(np.frombuffer(bytearray(file.read(size)), dtype))

    def filled(value: Any, depth: int) -> Any:
        if isinstance(value, _TensorPlan):
            key, offset, shape, strides, *_ = value.arguments
            return storages[key].as_strided(shape, strides, offset)
        if isinstance(value, dict) and depth:
            return {name: filled(item, depth - 1) for name, item in value.items()}
        return value

    return filled(content, depth=2)
