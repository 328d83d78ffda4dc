"""3x3 convolutions by Winograd's method (Lavin and Gray, 2016), which needs down to a fifth of the multiplications.

An image is cut into overlapping tiles. Each tile, and each kernel, is transformed into P factors, and the convolution
becomes P matrix products over the channels. With channels last, an image's transform is a sparse matrix times rows of
channels, so one `embedding_bag` pads, cuts and transforms in a single pass.
"""

import math
from functools import cache, cached_property, lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from darktorch.model.cpu_kernels import PackedConvolution

# By the side of an output tile. Four rounds less on these than on 0, ±1, ±2; five rounds too much for inference.
_POINTS = {2: (0, 1, -1), 3: (0, 1, -1, 2), 4: (0, 2 / 3, -2 / 3, 1.5, -1.5), 5: (0, 1, -1, 0.5, -0.5, 2)}
# What moving one number costs, in multiplications: through a transform, and from main memory. Measured with AVX2.
_TRANSFORM_COST, _KERNEL_COST = 55, 16
_SLOWER_MEMORY = {"AVX2": 1, "AVX512": 2}  # relative to the arithmetic
_WORTHWHILE = 0.85
_TILES_AT_ONCE = 512  # bounds the transforms' tables, and keeps the factors in the cache


def best_tile(conv: nn.Conv2d, images: int, size_hw: tuple[int, int], *, training: bool) -> int | None:
    """The side of the tile that is quickest on this CPU, or None where the direct convolution is."""
    plain = (conv.kernel_size, conv.stride, conv.padding, conv.dilation, conv.groups) == ((3, 3), *[(1, 1)] * 3, 1)
    memory = _SLOWER_MEMORY.get(torch.backends.cpu.get_cpu_capability())
    if not plain or not memory:
        return None
    per_tile = 1 + memory * _TRANSFORM_COST * (1 / conv.in_channels + 1 / conv.out_channels)
    per_kernel = memory * _KERNEL_COST * (1 + training)  # training also writes the transformed kernel
    cost, tile = min(
        ((tile + 2) ** 2 * (images * _tile_count(size_hw, tile) * per_tile + per_kernel), tile)
        for tile in _POINTS
        if training or tile < 5
    )
    return tile if cost < _WORTHWHILE * 9 * images * math.prod(size_hw) else None


def _tile_count(size_hw: tuple[int, int], tile: int) -> int:
    return math.prod(math.ceil(side / tile) for side in size_hw)


class _Matrices(NamedTuple):
    """From the pixels of a flattened tile to its P factors."""

    input: Tensor  # [P, P]
    kernel: Tensor  # [P, 9]
    output: Tensor  # [P, tile * tile]; its transpose turns the products into pixels


@cache
def _matrices(tile: int) -> _Matrices:
    points = torch.tensor(_POINTS[tile], dtype=torch.float64)

    def evaluation(terms: int) -> Tensor:
        return torch.cat([torch.vander(points, terms, increasing=True), torch.eye(terms, dtype=torch.float64)[-1:]])

    sides = evaluation(tile + 2).inverse().T.contiguous(), evaluation(3), evaluation(tile)
    return _Matrices(*(F.hardshrink(torch.kron(side, side), 1e-9).float() for side in sides))


class _Sparse:
    """A matrix given by its entries, to multiply rows of channels by."""

    def __init__(self, rows: Tensor, columns: Tensor, values: Tensor, height: int) -> None:
        order = rows.argsort(stable=True)
        self.columns, self.values = columns[order].int(), values[order]
        self.starts = F.pad(rows.bincount(minlength=height).cumsum(0), (1, 0)).int()

    def __matmul__(self, rows: Tensor) -> Tensor:
        rows = rows.contiguous().flatten(0, -2)
        return F.embedding_bag(
            self.columns, rows, self.starts, mode="sum", per_sample_weights=self.values, include_last_offset=True
        )


class _Transform:
    """`matrix` on every tile of a few images, and its transpose. Each table is made when it is first used."""

    def __init__(self, matrix: Tensor, shape: tuple[int, int, int], step: int, border: int) -> None:
        self._matrix, self._pixel_count, side = matrix, math.prod(shape), step + 2 * border
        padding = (border, border + -shape[2] % step, border, border + -shape[1] % step)
        pixels = F.pad(torch.arange(self._pixel_count).view(shape), padding, value=-1)
        self._tiles = pixels.unfold(1, side, step).unfold(2, side, step).reshape(-1, side * side)
        self._gathering: dict[tuple[int, int], _Sparse] = {}

    def spread(self, pixels: Tensor) -> Tensor:  # [B, H, W, C] -> [tiles, P, C]
        return (self._spreading @ pixels).unflatten(0, (len(self._tiles), -1))

    def gather(self, factors: Tensor) -> Tensor:  # [tiles, P, C], with either axis first in memory -> [B * H * W, C]
        by_tile = factors.is_contiguous()
        steps = (len(self._matrix), 1) if by_tile else (1, len(self._tiles))
        if steps not in self._gathering:
            tiles, products, pixels, values = self._entries()
            self._gathering[steps] = _Sparse(pixels, tiles * steps[0] + products * steps[1], values, self._pixel_count)
        return self._gathering[steps] @ (factors if by_tile else factors.transpose(0, 1))

    @cached_property
    def _spreading(self) -> _Sparse:
        tiles, products, pixels, values = self._entries()
        return _Sparse(tiles * len(self._matrix) + products, pixels, values, len(self._tiles) * len(self._matrix))

    def _entries(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        products, places = self._matrix.nonzero(as_tuple=True)
        pixels = self._tiles[:, places]
        tiles, entry = (pixels >= 0).nonzero(as_tuple=True)
        return tiles, products[entry], pixels[tiles, entry], self._matrix[products, places][entry]


@lru_cache(64)
def _transforms(shape: tuple[int, int, int], tile: int) -> tuple[_Transform, _Transform]:
    """Of the input and of the output."""
    matrices = _matrices(tile)
    return _Transform(matrices.input, shape, tile, 1), _Transform(matrices.output, shape, tile, 0)


def _kernel_factors(kernel: Tensor, tile: int) -> Tensor:  # [filters, channels, 3, 3] -> [P, filters, channels]
    taps = kernel.detach().permute(0, 2, 3, 1).flatten(1, 2).contiguous()
    return torch.bmm(_matrices(tile).kernel.expand(len(kernel), -1, -1), taps).transpose(0, 1)


def _multiply(factors: Tensor, matrices: Tensor) -> Tensor:  # [tiles, P, A], [P, A, B] -> [tiles, P, B]
    return torch.bmm(factors.transpose(0, 1), matrices).transpose(0, 1)


def _in_parts(images: Tensor, tile: int) -> list[tuple[Tensor, _Transform, _Transform]]:
    """A few images at a time, as `[B, H, W, C]`, with their transforms."""
    size_hw = (images.shape[2], images.shape[3])
    parts = images.detach().permute(0, 2, 3, 1).split(max(_TILES_AT_ONCE // _tile_count(size_hw, tile), 1))
    return [(part, *_transforms((len(part), *size_hw), tile)) for part in parts]


def _as_images(parts: list[Tensor], like: Tensor) -> Tensor:
    pixels = torch.cat(parts) if len(parts) > 1 else parts[0]
    return pixels.view(len(like), *like.shape[2:], -1).permute(0, 3, 1, 2)


class FusedWinograd(nn.Module):
    """For inference: the kernel is transformed once, and the P products are the groups of one 1x1 convolution."""

    def __init__(self, conv: nn.Conv2d, activation: nn.Module, tile: int) -> None:
        super().__init__()
        self.tile, self.activation = tile, activation
        factors = _kernel_factors(conv.weight, tile)
        products, _, channels = factors.shape
        assert conv.bias is not None
        # The products that the output transform turns into a tile of ones.
        ones = _matrices(tile).output.T.contiguous().double().pinverse().sum(1).float()
        kernel, bias = factors.reshape(-1, channels, 1, 1), torch.outer(ones, conv.bias).flatten()
        self.products = PackedConvolution(kernel, bias, ((0, 0), (1, 1), (1, 1), products), nn.Identity())

    def forward(self, x: Tensor) -> Tensor:
        parts = []
        for part, inputs, outputs in _in_parts(x, self.tile):
            factors = inputs.spread(part)
            products = self.products(factors.view(1, 1, len(factors), -1).permute(0, 3, 1, 2))
            parts.append(outputs.gather(products.permute(0, 2, 3, 1).view(*factors.shape[:2], -1)))
        return self.activation(_as_images(parts, x))


class _Convolve(torch.autograd.Function):
    """Keeps only what a direct convolution keeps. The factors are several times as large, and cheap to make again."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, kernel: Tensor, tile: int) -> Tensor:
        ctx.save_for_backward(x, kernel)
        ctx.tile, factors = tile, _kernel_factors(kernel, tile).mT
        parts = [
            outputs.gather(_multiply(inputs.spread(part), factors)) for part, inputs, outputs in _in_parts(x, tile)
        ]
        return _as_images(parts, x).detach()  # an activation may overwrite it, which autograd forbids for a view

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, Tensor, None]:
        (x, kernel), tile = ctx.saved_tensors, ctx.tile
        factors = _kernel_factors(kernel, tile)
        of_factors, of_parts = factors.new_empty(factors.shape), []
        for number, ((part, inputs, outputs), (gradient, _, _)) in enumerate(
            zip(_in_parts(x, tile), _in_parts(gradients[0], tile), strict=True)
        ):
            of_products = outputs.spread(gradient)
            of_factors.baddbmm_(of_products.permute(1, 2, 0), inputs.spread(part).transpose(0, 1), beta=min(number, 1))
            if ctx.needs_input_grad[0]:
                of_parts.append(inputs.gather(_multiply(of_products, factors)))
        of_taps = torch.bmm(_matrices(tile).kernel.T.expand(len(kernel), -1, -1), of_factors.transpose(0, 1))
        return _as_images(of_parts, x) if of_parts else None, _as_images([of_taps], kernel), None


class TrainableWinograd(nn.Module):
    """Stands in for `conv`, whose parameters it trains, and leaves to it the shapes on which it is quicker."""

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.conv = conv

    def forward(self, x: Tensor) -> Tensor:
        tile = best_tile(self.conv, len(x), (x.shape[2], x.shape[3]), training=True)
        if tile is None:
            return self.conv(x)
        y = _Convolve.apply(x, self.conv.weight, tile)
        return y if self.conv.bias is None else y + self.conv.bias[:, None, None]
