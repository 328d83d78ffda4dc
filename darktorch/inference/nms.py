"""Non-maximum suppression, per class and over all heads together, as in Darknet."""

from dataclasses import dataclass

import torch
from torch import Tensor

from darktorch.boxes import aligned_iou, centre_distance, from_centres
from darktorch.graph import ops
from darktorch.graph.graph import Graph

MAX_CANDIDATES = 10_000  # per image, best first: a fixed cap keeps an untrained model cheap and repeatable
_CHUNK = 256


@dataclass(frozen=True)
class Suppression:
    conf_thres: float
    iou_thres: float
    max_det: int = 300
    distance_power: float | None = None  # compare IoU less the centres' distance to this power
    agnostic: bool = False
    classes: tuple[int, ...] = ()


def distance_power(graph: Graph) -> float | None:
    """What the last head's `nms_kind` asks for. In spite of its name, `greedynms` uses the distance too."""
    head = graph.heads[-1].op
    if not isinstance(head, ops.Yolo) or head.nms_kind == "default":
        return None
    return head.beta_nms if head.nms_kind == "diounms" else 0.6


def suppress(decoded: Tensor, rule: Suppression, extent_wh: tuple[int, int] = (1, 1)) -> tuple[Tensor, Tensor, Tensor]:
    """One image's boxes, scores and labels, best first, from its `[N, 5 + C]` rows.

    Darknet measures the distance between centres in fractions of the image, whose size is `extent_wh`.
    """
    rows = decoded[decoded[:, 4] > rule.conf_thres]
    scores = rows[:, 5:] * rows[:, 4:5]
    passing = scores > rule.conf_thres
    if rule.classes:
        passing &= torch.isin(torch.arange(scores.shape[1]), torch.tensor(rule.classes)).to(scores.device)
    row, labels = passing.nonzero(as_tuple=True)
    scores = scores[row, labels]
    if len(scores) > MAX_CANDIDATES:
        best = scores.topk(MAX_CANDIDATES, sorted=False).indices.sort().values
        row, labels, scores = row[best], labels[best], scores[best]
    scores, order = scores.sort(descending=True, stable=True)
    boxes, labels = from_centres(rows[row[order], :4]), labels[order]
    groups = torch.zeros_like(labels) if rule.agnostic else labels

    # Importing torchvision takes longer than detecting in a few images, so it waits for work that repays it.
    if rule.distance_power is None and len(scores) > _CHUNK:
        kept = _survivors_by_iou(boxes, scores, groups, rule)
    else:
        kept = _survivors(boxes.cpu() / torch.tensor(extent_wh * 2), groups.cpu(), rule).to(boxes.device)
    kept = kept[: rule.max_det]
    return boxes[kept], scores[kept], labels[kept]


def _survivors_by_iou(boxes: Tensor, scores: Tensor, groups: Tensor, rule: Suppression) -> Tensor:
    from torchvision.ops import batched_nms

    # A box's fate depends only on better ones, so the best few settle the result once enough of them survive.
    count = 4 * rule.max_det if len(scores) > 16 * rule.max_det else len(scores)
    while True:
        kept: Tensor = batched_nms(boxes[:count], scores[:count], groups[:count], rule.iou_thres)
        if len(kept) >= rule.max_det or count >= len(scores):
            return kept.sort().values
        count *= 4


def _survivors(boxes: Tensor, groups: Tensor, rule: Suppression) -> Tensor:
    """Greedy suppression by any measure, a chunk of boxes at a time."""
    kept = torch.empty(0, dtype=torch.int64)
    for start in range(0, len(boxes), _CHUNK):
        chunk = torch.arange(start, min(start + _CHUNK, len(boxes)))
        rivals = torch.cat([kept, chunk])
        better, worse = ((groups[rivals, None] == groups[chunk]) & (rivals[:, None] < chunk)).nonzero(as_tuple=True)
        pair = boxes[rivals[better]], boxes[chunk[worse]]
        overlap = aligned_iou(*pair)
        if rule.distance_power is not None:
            overlap -= centre_distance(*pair) ** rule.distance_power
        clashing = overlap > rule.iou_thres
        better, worse = better[clashing], worse[clashing] + len(kept)
        # Only a survivor suppresses. Repeating that rule settles one more link of each chain of overlaps.
        alive, previous = torch.ones(len(rivals), dtype=torch.bool), None
        while previous is None or not torch.equal(alive, previous):
            alive, previous = torch.ones_like(alive).index_fill_(0, worse[alive[better]], False), alive
        kept = rivals[alive]
        if len(kept) >= rule.max_det:
            break
    return kept
