"""The faster forms of layers, against torch's plain operators in double precision."""

import copy

import pytest
import torch
from helpers import build, conv, randomised
from torch import nn

from darktorch.model import winograd
from darktorch.model.accelerate import for_training
from darktorch.model.cpu_kernels import PackedConvolution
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
    plain, x = nn.Conv2d(19, 24, 3, padding=1), torch.randn(shape[0], 19, *shape[1:])
    fused = FusedWinograd(plain, nn.LeakyReLU(0.1, inplace=True), tile)
    assert_near(fused(x), nn.LeakyReLU(0.1)(plain.double()(x.double())), 1e-5)


@pytest.mark.parametrize("tile", [2, 3, 4, 5])
@pytest.mark.parametrize("shape", SHAPES)
def test_trainable_winograd_has_a_convolutions_gradients(shape, tile, monkeypatch):
    monkeypatch.setattr(winograd, "best_tile", lambda *_, training: tile)
    plain = nn.Conv2d(19, 24, 3, padding=1, bias=tile % 2)
    x, direction = torch.randn(shape[0], 19, *shape[1:]), torch.randn(shape[0], 24, *shape[1:])

    def results(module, x):
        y = module(x.requires_grad_()).mul_(2)
        return y, *torch.autograd.grad(y, [x, *module.parameters()], direction.to(y.dtype))

    expected = results(copy.deepcopy(plain).double(), x.double())
    for pair in zip(results(TrainableWinograd(plain), x), expected, strict=True):
        assert_near(*pair, 1e-4)


@pytest.mark.parametrize(("channels", "size", "groups"), [(256, 1, 1), (96, 1, 4), (24, 3, 24), (3, 6, 1)])
@torch.no_grad()
def test_a_packed_kernel_serves_every_shape_in_its_own_layout(channels, size, groups, capfd):
    plain = nn.Conv2d(channels, 264, size, groups=groups) if groups < 24 else nn.Conv2d(24, 24, size, groups=24)
    packed = PackedConvolution(plain.weight, plain.bias, ((0, 0), (1, 1), (1, 1), groups), nn.SiLU())
    inputs = [torch.randn(images, channels, side, side) for images, side in ((1, 10), (16, 10), (2, 31))]
    for x in inputs * 2:
        assert_near(packed(x), nn.SiLU()(copy.deepcopy(plain).double()(x.double())), 1e-5)

    inputs = [x.contiguous(memory_format=torch.channels_last) for x in inputs]
    with torch.backends.mkldnn.verbose(torch.backends.mkldnn.VERBOSE_ON):
        list(map(packed, inputs))
    operations = capfd.readouterr().out
    assert ",convolution," in operations and ",reorder," not in operations


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="needs an x86 CPU")
def test_the_twin_that_trains_gives_its_model_the_same_gradients():
    body = conv(160, stride=2, activation="swish") + conv(160, activation="mish") + conv(160, activation="swish")
    head = conv(6, 1, activation="linear", norm=0) + "[yolo]\nmask=0\nanchors=9,9\nclasses=1\nnum=1\n"
    model = randomised(build(f"[net]\nwidth=40\nheight=40\nchannels=3\n{body}[shortcut]\nfrom=-3\n{head}")).train()
    reference, images = copy.deepcopy(model).double(), torch.rand(4, 3, 40, 40)
    with torch.profiler.profile() as profile:
        for_training(model, (), torch.float32, plain_operators=False)(images)[0].square().sum().backward()
    assert sum(event.name == "_ConvolveBackward" for event in profile.events()) == 2
    reference(images.double())[0].square().sum().backward()
    for found, expected in zip(model.parameters(), reference.parameters(), strict=True):
        assert_near(found.grad, expected.grad, 1e-3)
