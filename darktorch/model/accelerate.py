"""Swapping a model's layers for faster forms that compute the same."""

import copy
import itertools
from collections.abc import Container
from typing import TypeVar

import torch
from torch import nn

from darktorch.graph import ops
from darktorch.graph.graph import Layer
from darktorch.hardware import native_half
from darktorch.model.cpu_kernels import PackedConvolution, SeparableMaxPool
from darktorch.model.darknet import Darknet
from darktorch.model.layers import Convolution
from darktorch.model.winograd import FusedWinograd, TrainableWinograd, best_tile

ModuleT = TypeVar("ModuleT", bound=nn.Module)


def cast_body(model: Darknet, dtype: torch.dtype) -> Darknet:
    """All but the heads, which decode boxes in fp32."""
    for index, module in enumerate(model.module_list):
        if index not in model.yolo_layers:
            module.to(dtype)
    return model


@torch.no_grad()
def for_inference(model: Darknet, device: torch.device, dtype: torch.dtype) -> Darknet:
    cast_body(model.eval().fuse().requires_grad_(False).to(device), dtype)
    if device.type == "cpu":
        for layer in model.graph.layers:
            model.module_list[layer.index] = cpu_form(model.module_list[layer.index], layer, dtype)
    return model.to(memory_format=torch.channels_last)


@torch.no_grad()
def for_training(model: Darknet, frozen: Container[int], dtype: torch.dtype, *, plain_operators: bool) -> Darknet:
    """A twin that trains the model's parameters. The frozen layers at its start are in their inference form."""
    layers = list(model.module_list)
    cpu_kernels = model.heads[0].anchors.is_cpu and not plain_operators
    stem = list(itertools.takewhile(lambda layer: layer.index in frozen, model.graph.layers))
    for layer in stem:
        if layer.index not in model.yolo_layers:
            module = copy.deepcopy(layers[layer.index])
            if isinstance(module, Convolution):
                module.fuse()
            module.to(dtype).to(memory_format=torch.channels_last)
            layers[layer.index] = cpu_form(module, layer, dtype) if cpu_kernels else module
    if cpu_kernels and dtype == torch.float32:
        for index, module in enumerate(layers):
            if index >= len(stem) and isinstance(module, Convolution) and module.Conv2d.kernel_size == (3, 3):
                layers[index] = _with_parts(module, Conv2d=TrainableWinograd(module.Conv2d))
    return _with_parts(model, module_list=nn.ModuleList(layers))


def _with_parts(module: ModuleT, **parts: nn.Module) -> ModuleT:
    twin = copy.copy(module)
    twin._modules = {**module._modules, **parts}
    return twin


def cpu_form(module: nn.Module, layer: Layer, dtype: torch.dtype) -> nn.Module:
    """The fastest form of a fused layer whose gradient is not needed."""
    op = layer.op
    if not isinstance(op, ops.Window) or op.antialiasing:
        return module
    if isinstance(op, ops.MaxPool) and op.side > 1 and len(set(op.stride_hw)) == 1 and not op.maxpool_depth:
        return SeparableMaxPool(op)
    if not isinstance(module, Convolution):
        return module
    conv = module.Conv2d
    if not torch.backends.mkldnn.is_available() or dtype not in (torch.float32, native_half(torch.device("cpu"))):
        return module
    size_hw = (layer.shape.height, layer.shape.width)
    if dtype == torch.float32 and (tile := best_tile(conv, 1, size_hw, training=False)):
        return FusedWinograd(conv, module.activation, tile)
    geometry = (conv.padding, conv.stride, conv.dilation, conv.groups)
    return PackedConvolution(conv.weight, conv.bias, geometry, module.activation)
