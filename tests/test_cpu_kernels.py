"""The faster forms of layers, against torch's plain operators in double precision."""

import copy

import pytest
import torch
from torch import nn

from darktorch.model import winograd
from darktorch.model.winograd import FusedWinograd, TrainableWinograd

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")

# The last has more tiles than are taken at once, and its parts are unequal.
SHAPES = [(1, 1, 1), (2, 13, 13), (3, 7, 10), (5, 70, 61)]


def assert_near(found, expected, share):
    torch.testing.assert_close(found.double(), expected, rtol=0, atol=share * expected.abs().max().item())


@pytest.mark.parametrize("tile", [2, 3, 4])
@pytest.mark.parametrize("shape", SHAPES)
@torch.no_grad()
def test_fused_winograd_equals_a_convolution(shape, tile):
    conv, x = nn.Conv2d(19, 24, 3, padding=1), torch.randn(shape[0], 19, *shape[1:])
    fused = FusedWinograd(conv, nn.LeakyReLU(0.1, inplace=True), (8, 8), tile)
    assert_near(fused(x), nn.LeakyReLU(0.1)(conv.double()(x.double())), 1e-5)


@pytest.mark.parametrize("tile", [2, 3, 4, 5])
@pytest.mark.parametrize("shape", SHAPES)
def test_trainable_winograd_has_a_convolutions_gradients(shape, tile, monkeypatch):
    monkeypatch.setattr(winograd, "best_tile", lambda *_, training: tile)
    conv = nn.Conv2d(19, 24, 3, padding=1, bias=tile % 2)
    x, direction = torch.randn(shape[0], 19, *shape[1:]), torch.randn(shape[0], 24, *shape[1:])

    def results(module, x):
        y = module(x.requires_grad_()).mul_(2)
        return y, *torch.autograd.grad(y, [x, *module.parameters()], direction.to(y.dtype))

    expected = results(copy.deepcopy(conv).double(), x.double())
    for pair in zip(results(TrainableWinograd(conv), x), expected, strict=True):
        assert_near(*pair, 1e-4)
