"""Preparing a model to run as fast as it can when it will never train again."""

import copy
import itertools
from collections.abc import Container

import torch
from torch import nn

from darktorch.graph import ops
from darktorch.graph.graph import Layer
from darktorch.hardware import native_half
from darktorch.model.cpu_kernels import PackedConvolution, SeparableMaxPool, WinogradConvolution
from darktorch.model.darknet import Darknet
from darktorch.model.layers import Convolution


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
def with_fast_stem(model: Darknet, frozen: Container[int], dtype: torch.dtype, *, plain_operators: bool) -> Darknet:
    """A twin that shares the model's layers, except that the frozen ones at its start are in their inference form."""
    layers = list(model.module_list)
    for layer in itertools.takewhile(lambda layer: layer.index in frozen, model.graph.layers):
        if layer.index not in model.yolo_layers:
            module = copy.deepcopy(layers[layer.index])
            if isinstance(module, Convolution):
                module.fuse()
            module.to(dtype).to(memory_format=torch.channels_last)
            on_cpu = model.heads[0].anchors.is_cpu and not plain_operators
            layers[layer.index] = cpu_form(module, layer, dtype) if on_cpu else module
    twin = copy.copy(model)
    twin._modules = {"module_list": nn.ModuleList(layers)}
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
    if dtype == torch.float32 and _suits_winograd(conv, layer):
        return WinogradConvolution(conv, module.activation)
    if torch.backends.mkldnn.is_available() and dtype in (torch.float32, native_half(torch.device("cpu"))):
        return PackedConvolution(conv, module.activation, (1, *layer.in_shapes[0]))
    return module


def _suits_winograd(conv: nn.Conv2d, layer: Layer) -> bool:
    """Narrower layers spend the gain on transforms, and smaller maps on reading a kernel four times the size.

    With AVX-512 the direct product is so much faster that memory would be the limit throughout.
    """
    plain = (conv.kernel_size, conv.stride, conv.padding, conv.dilation, conv.groups) == ((3, 3), *[(1, 1)] * 3, 1)
    wide = min(conv.in_channels, conv.out_channels) >= 128 and layer.shape.height * layer.shape.width >= 400
    return plain and wide and torch.backends.cpu.get_cpu_capability() == "AVX2"
