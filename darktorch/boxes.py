"""Box arithmetic. `boxes` are x1, y1, x2, y2 in pixels; other forms say so in their names."""

import math

import torch
from torch import Tensor

_TINY = 1e-9


def from_centres(cxcywh: Tensor) -> Tensor:  # [..., 4] -> [..., 4]
    centres, half = cxcywh[..., :2], cxcywh[..., 2:4] / 2
    return torch.cat([centres - half, centres + half], -1)


def to_centres(boxes: Tensor) -> Tensor:  # [..., 4] -> [..., 4]
    return torch.cat([(boxes[..., :2] + boxes[..., 2:]) / 2, sides(boxes)], -1)


def sides(boxes: Tensor) -> Tensor:  # [..., 4] -> [..., 2]
    return boxes[..., 2:] - boxes[..., :2]


def _area(wh: Tensor) -> Tensor:
    return wh[..., 0] * wh[..., 1]


def area(boxes: Tensor) -> Tensor:
    return _area(sides(boxes))


def intersection(a: Tensor, b: Tensor) -> Tensor:  # [..., 4], [..., 4] -> [...], broadcasting
    return _area((torch.minimum(a[..., 2:], b[..., 2:]) - torch.maximum(a[..., :2], b[..., :2])).clamp(min=0))


def aligned_iou(a: Tensor, b: Tensor) -> Tensor:  # [..., 4], [..., 4] -> [...], broadcasting
    shared = intersection(a, b)
    return shared / (area(a) + area(b) - shared).clamp(min=_TINY)


def centre_distance(a: Tensor, b: Tensor) -> Tensor:
    """The squared distance between centres over the squared diagonal of the box that encloses both."""
    offset = (a[..., :2] + a[..., 2:] - b[..., :2] - b[..., 2:]) / 2
    enclosing = torch.maximum(a[..., 2:], b[..., 2:]) - torch.minimum(a[..., :2], b[..., :2])
    return offset.square().sum(-1) / enclosing.square().sum(-1).clamp(min=_TINY)


def complete_iou(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """CIoU (Zheng et al., 2020), and the plain IoU on which it builds."""
    iou = aligned_iou(a, b)
    angle_a, angle_b = (torch.atan(wh[..., 0] / (wh[..., 1] + 1e-4)) for wh in (sides(a), sides(b)))
    mismatch = (4 / math.pi**2) * (angle_a - angle_b).square()
    trade_off = (mismatch / (1 - iou + mismatch + 1e-7)).detach()
    return iou - centre_distance(a, b) - trade_off * mismatch, iou
