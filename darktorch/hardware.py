"""Choosing the device and the number format."""

import os
import re

import torch

from darktorch.errors import SettingsError
from darktorch.progress import log
from darktorch.settings import Precision

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
PRECISION_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def parse_devices(text: str) -> list[torch.device]:
    """The devices that `--device` names; with nothing named, the best one present."""
    names = text.lower().replace(" ", "").split(",") if text else []
    if not names:
        names = ["0" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"]
    return [_parse_device(name) for name in names]


def _parse_device(name: str) -> torch.device:
    if name == "cpu" or (name == "mps" and torch.backends.mps.is_available()):
        return torch.device(name)
    cuda = re.fullmatch(r"cuda|(?:cuda:)?([0-9]{1,3})", name)
    count = torch.cuda.device_count()
    if cuda and int(cuda[1] or 0) < count:
        return torch.device("cuda", int(cuda[1] or 0))
    present = ["cpu", *map(str, range(count)), *["mps"] * torch.backends.mps.is_available()]
    raise SettingsError(f"--device {name}: there is no such device here; use {' or '.join(present)}")


def native_half(device: torch.device) -> torch.dtype | None:
    """The 16-bit format that `device` computes faster than fp32, preferring the one that cannot overflow."""
    if device.type == "cuda":
        generation = torch.cuda.get_device_capability(device)[0]
        return torch.bfloat16 if generation >= 8 else torch.float16 if generation == 7 else None
    if device.type == "cpu" and (torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()):
        return torch.bfloat16
    return None


def training_dtype(precision: Precision, device: torch.device) -> torch.dtype:
    return native_half(device) or torch.float32 if precision == "auto" else DTYPES[precision]


def inference_dtype(precision: Precision, half: bool, device: torch.device) -> torch.dtype:
    """fp16 on a GPU, because its three extra bits show in boxes; fp32 on a CPU, so that results equal Darknet's."""
    if precision != "auto":
        return DTYPES[precision]
    if device.type != "cpu":
        return torch.float16 if half or native_half(device) else torch.float32
    if half and not native_half(device):
        log.info("This CPU has no native bf16, so --half would be slower; using fp32")
    return native_half(device) or torch.float32 if half else torch.float32


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"cpu ({torch.get_num_threads()} threads)" if device.type == "cpu" else device.type


def usable_cores() -> int:
    """This process's share of the machine's cores."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(cores // int(os.environ.get("LOCAL_WORLD_SIZE", "1")), 1)
