"""The processes of one run. Alone, every method is trivial, so the loop has one path."""

import mmap
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from darktorch.data import image_cache
from darktorch.data.images import Pixels
from darktorch.errors import SettingsError
from darktorch.files import cache_folder
from darktorch.hardware import parse_devices

T = TypeVar("T")
_PATIENCE = timedelta(hours=2)  # for a rank that is scanning or downloading; a dead one is noticed at once


@dataclass(frozen=True)
class Team:
    device: torch.device
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    host_group: Any = None  # gloo, so that agreeing on something never waits for a GPU

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.host_group)
        return values

    def from_leader(self, value: T) -> T:
        return self.gather(value)[0]

    def largest(self, values: Sequence[float]) -> list[float]:
        return [max(column) for column in zip(*self.gather(values), strict=True)]

    @contextmanager
    def leader_first(self) -> Iterator[None]:
        """One process per machine scans or downloads, and the others then find its work done."""
        if self.local_rank:
            self.gather(None)
        yield
        if not self.local_rank:
            self.gather(None)

    def allocate(self, size: int) -> Pixels:
        """One buffer per machine. Its file is unlinked as soon as all have mapped it."""
        if self.size == 1:
            return image_cache.allocate(size)
        with tempfile.NamedTemporaryFile(dir=cache_folder()) as own:
            own.truncate(0 if self.local_rank else max(min(size, image_cache.disk_budget()), 1))
            name = self.gather(own.name)[self.rank - self.local_rank]
            # Windows opens a temporary file a second time only with this flag.
            with open(os.open(name, os.O_RDWR | getattr(os, "O_TEMPORARY", 0)), "r+b") as shared:
                buffer = np.frombuffer(mmap.mmap(shared.fileno(), 0), np.uint8)
            self.gather(None)
        return buffer


def under_torchrun() -> bool:
    return int(os.environ.get("WORLD_SIZE", "1")) > 1


@contextmanager
def join_team(device_setting: str) -> Iterator[Team]:
    devices = parse_devices(device_setting)
    if not under_torchrun():
        if len(devices) > 1:
            raise SettingsError("several devices need a process each; use 'darktorch train --device 0,1', or torchrun")
        with torch.cuda.device(devices[0].index if devices[0].type == "cuda" else -1):
            yield Team(devices[0])
        return
    local_rank, local_size = int(os.environ.get("LOCAL_RANK", "0")), int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    device = devices[local_rank % len(devices)]
    if device.type == "cuda":
        device = device if len(devices) >= local_size and device_setting else parse_devices(str(local_rank))[0]
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" and dist.is_nccl_available() else "gloo")
    host_group = dist.new_group(backend="gloo", timeout=_PATIENCE)
    yield Team(device, dist.get_rank(), dist.get_world_size(), local_rank, local_size, host_group)
    dist.destroy_process_group()
