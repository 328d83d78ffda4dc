"""Preparing a model to run as fast as it can when it will never train again."""

import torch

from darktorch.model.darknet import Darknet


def cast_body(model: Darknet, dtype: torch.dtype) -> Darknet:
    """All but the heads, which decode boxes in fp32."""
    for index, module in enumerate(model.module_list):
        if index not in model.yolo_layers:
            module.to(dtype)
    return model


def for_inference(model: Darknet, device: torch.device, dtype: torch.dtype) -> Darknet:
    model.eval().fuse().requires_grad_(False).to(device, memory_format=torch.channels_last)
    return cast_body(model, dtype)
