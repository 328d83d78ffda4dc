"""Faster forms of fused layers, for inference on a CPU. They compute what the plain ones do, and need no compiler."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from darktorch.graph import ops
from darktorch.model.layers import pad_window

# Activations that oneDNN applies while a convolution's result is still in registers.
_POST_OPS: dict[type[nn.Module], str] = {
    nn.Identity: "none",
    nn.ReLU: "relu",
    nn.LeakyReLU: "leaky_relu",
    nn.SiLU: "swish",
    nn.Sigmoid: "sigmoid",
}


class PackedConvolution(nn.Module):
    """The operator that torch.compile emits: the kernel is laid out once, where `F.conv2d` does it on every call."""

    def __init__(self, conv: nn.Conv2d, activation: nn.Module, input_shape: tuple[int, ...]) -> None:
        super().__init__()
        self.geometry = (conv.padding, conv.stride, conv.dilation, conv.groups)
        self.kernel = torch.ops.mkldnn._reorder_convolution_weight(conv.weight, *self.geometry, input_shape)
        self.bias = conv.bias
        slope = [activation.negative_slope] if isinstance(activation, nn.LeakyReLU) else []
        self.post_op = (_POST_OPS.get(type(activation), "none"), slope, "")
        self.rest = nn.Identity() if type(activation) in _POST_OPS else activation

    def forward(self, x: Tensor) -> Tensor:
        x = x.contiguous(memory_format=torch.channels_last)
        return self.rest(
            torch.ops.mkldnn._convolution_pointwise(x, self.kernel, self.bias, *self.geometry, *self.post_op)
        )


def _winograd_matrices() -> tuple[Tensor, Tensor, Tensor]:
    """For the input, the kernel and the output of F(4x4, 3x3) (Lavin and Gray, 2016), acting on flattened tiles."""
    points = torch.tensor([0, 2 / 3, -2 / 3, 3 / 2, -3 / 2], dtype=torch.float64)  # which round less than 0, ±1, ±2

    def evaluation(terms: int) -> Tensor:
        return torch.cat([torch.vander(points, terms, increasing=True), torch.eye(terms, dtype=torch.float64)[-1:]])

    tile, kernel, result = (part.contiguous() for part in (evaluation(6).inverse().T, evaluation(3), evaluation(4).T))
    return torch.kron(tile, tile).float(), torch.kron(kernel, kernel).float(), torch.kron(result, result).float()


class WinogradConvolution(nn.Module):
    """A 3x3 convolution with a quarter of the multiplications, which repays its transforms on wide layers."""

    def __init__(self, conv: nn.Conv2d, activation: nn.Module) -> None:
        super().__init__()
        self.into, for_kernel, self.out_of = _winograd_matrices()
        taps = conv.weight.permute(2, 3, 1, 0).reshape(9, -1)
        self.kernel = (for_kernel @ taps).view(36, conv.in_channels, conv.out_channels)
        self.bias, self.activation = conv.bias, activation

    def forward(self, x: Tensor) -> Tensor:
        batch, channels, height, width = x.shape
        rows, columns = math.ceil(height / 4), math.ceil(width / 4)
        padded = F.pad(x.permute(0, 2, 3, 1), (0, 0, 1, 4 * columns - width + 1, 1, 4 * rows - height + 1))
        tiles = padded.unfold(1, 6, 4).unfold(2, 6, 4).permute(4, 5, 0, 1, 2, 3).reshape(36, -1)
        products = torch.bmm((self.into @ tiles).view(36, -1, channels), self.kernel)
        blocks = (self.out_of @ products.view(36, -1)).view(4, 4, batch, rows, columns, -1)
        y = x.new_empty(batch, rows, 4, columns, 4, blocks.shape[-1])
        assert self.bias is not None
        torch.add(blocks.permute(2, 3, 0, 4, 1, 5), self.bias, out=y)
        return self.activation(y.view(batch, 4 * rows, 4 * columns, -1)[:, :height, :width].permute(0, 3, 1, 2))


class SeparableMaxPool(nn.Module):
    """Maxima of shifted views, a side at a time. `F.max_pool2d` also finds where each maximum is, which costs more."""

    def __init__(self, op: ops.MaxPool) -> None:
        super().__init__()
        self.op = op

    def forward(self, x: Tensor) -> Tensor:
        size, stride = self.op.side, self.op.stride_hw[0]
        if size != stride or x.shape[2] % size or x.shape[3] % size or self.op.total_padding > 1:
            x = pad_window(x, self.op, -math.inf)
        for axis in (2, 3):
            covered = 1
            while covered < size:
                shift = min(covered, size - covered)
                covered += shift
                step = stride if covered == size else 1
                before = (slice(None),) * axis
                x = torch.maximum(x[(*before, slice(0, -shift, step))], x[(*before, slice(shift, None, step))])
        return x
