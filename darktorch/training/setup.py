"""Putting a run together: from settings, a dataset and a start to the parts that the loop drives."""

import importlib.util
import math
import shutil
from dataclasses import dataclass, replace

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from darktorch.data.augment import Strength
from darktorch.data.batches import BatchMaker
from darktorch.data.image_cache import ScaledImages
from darktorch.data.index import Dataset, Split
from darktorch.data.resize import Fit
from darktorch.errors import SettingsError
from darktorch.graph.edit import with_size
from darktorch.graph.graph import Graph
from darktorch.graph.summary import totals
from darktorch.hardware import PRECISION_NAMES, describe, training_dtype, usable_cores
from darktorch.model.accelerate import with_fast_stem
from darktorch.progress import log
from darktorch.settings import TrainSettings
from darktorch.training.anchors import anchor_fit, with_fitted_anchors
from darktorch.training.loss import require_trainable
from darktorch.training.runner import CudaRunner, Runner
from darktorch.training.schedule import Schedule, stem_to_freeze
from darktorch.training.sizes import plan_canvases, plan_sizes
from darktorch.training.start import Start, freeze, frozen_layers
from darktorch.training.step import Step
from darktorch.training.team import Team
from darktorch.weights.trained import Trained

DEFAULT_EPOCHS = 100
_SMALLEST_BATCH, _LARGEST_BATCH, _ENOUGH_STEPS = 8, 32, 800
_COMPILE_ABOVE_FLOPS = 1e17  # some twenty minutes of a fast GPU; compiling takes two, and saves a sixth
_ROUGH_GPU_FLOPS, _ROUGH_CORE_FLOPS = 2e13, 7e10  # only to tell a short --time from a long one


@dataclass(frozen=True)
class Setup:
    settings: TrainSettings  # with every choice that a resumed run must repeat filled in
    team: Team
    template: Trained  # all that is saved beside the tensors
    schedule: Schedule
    batches: BatchMaker
    validation: ScaledImages
    runner: Runner
    loader_threads: int


def set_up(settings: TrainSettings, dataset: Dataset, start: Start, pretrained: bool, team: Team) -> Setup:
    sizes = plan_sizes(start.trained.graph, settings)
    graph = with_size(start.trained.graph, sizes.test_hw)
    fit = Fit.of(graph)
    train = ScaledImages(dataset.splits["train"], fit._replace(size_hw=sizes.largest_hw))
    validation = ScaledImages(dataset.splits["valid"], fit)
    graph = _with_suitable_anchors(graph, train.split, settings, start, pretrained)
    settings = _decided(settings, graph, len(train.split), pretrained, team)
    assert settings.batch_size is not None and settings.frozen_stride is not None

    torch.manual_seed(settings.seed)
    template = replace(start.trained, graph=graph, dataset=dataset.source)
    model = template.build()
    require_trainable(model)
    frozen = frozen_layers(graph, settings.freeze_layers, settings.frozen_stride)
    freeze(model.to(team.device, memory_format=torch.channels_last), frozen)
    step = Step(model, settings, training_dtype(settings.precision, team.device), adam=settings.adam)
    step.forward = with_fast_stem(model, frozen, step.dtype, plain_operators=bool(settings.compile))
    log.info(f"Model: {graph.source}, {totals(graph)}; {fit.mode}")

    if settings.cache_images:
        for source in (train, validation):
            source.cache(usable_cores(), team.allocate, range(team.local_rank, len(source.split), team.local_size))
        team.gather(None)
    on_gpu = team.device.type == "cuda"
    canvases = plan_canvases(train, sizes.scales, graph.stride, settings.rect)
    # On a GPU spare slots are free, and each new number of them costs a capture.
    slots = 2 * settings.batch_size * len(train.split.labels) // (len(train.split) * team.size) if on_gpu else 1
    batches = BatchMaker(
        train, canvases, settings.batch_size, settings.seed, team.rank, team.size, on_gpu, max(slots, 1)
    )
    steps = batches.steps_per_epoch * (settings.epochs or DEFAULT_EPOCHS)
    schedule = Schedule(settings, pretrained, bool(graph.net.flip), batches.batch_size, batches.steps_per_epoch, steps)

    runner = (CudaRunner if on_gpu else Runner)(step, team.device)
    runner.fit_in_memory(batches.make(0, Strength(), canvases[0]))
    step.parts = int(team.largest([step.parts])[0])
    _wrap_forward(step, settings, team)
    shapes = ", ".join(f"{height}x{width}" for (height, width), _ in canvases)
    log.info(
        f"Training on {f'{team.size} x ' * (team.size > 1)}{describe(team.device)} in {PRECISION_NAMES[step.dtype]}: "
        f"batch {settings.batch_size}{f' in {step.parts} parts' * (step.parts > 1)} at {shapes}"
        f"{', compiled, which takes a minute or two' * bool(settings.compile)}"
    )
    threads = _loader_threads(team.device, settings.cache_images) if settings.workers is None else settings.workers
    return Setup(settings, team, replace(template, tensors={}), schedule, batches, validation, runner, threads)


def _with_suitable_anchors(
    graph: Graph, split: Split, settings: TrainSettings, start: Start, pretrained: bool
) -> Graph:
    if settings.fit_anchors is False or settings.resume or not graph.heads:
        return graph
    sides = split.object_sides(Fit.of(graph))
    before = anchor_fit(graph, sides)
    if not (settings.fit_anchors or start.wants_anchors or before.is_poor):
        return graph
    fitted = with_fitted_anchors(graph, sides)
    after = anchor_fit(fitted, sides)
    log.info(
        f"Anchors: refitted to the data; they suited {before.covered:.1%} of the objects, and now {after.covered:.1%}"
    )
    return fitted


def _decided(settings: TrainSettings, graph: Graph, images: int, pretrained: bool, team: Team) -> TrainSettings:
    """Fill in the choices that depend on how much work the run is."""
    on_gpu, flops_per_image = team.device.type == "cuda", 3 * graph.flops
    epochs: float = settings.epochs or (math.inf if settings.time else DEFAULT_EPOCHS)
    if settings.time:
        rough_speed = (
            _ROUGH_GPU_FLOPS * team.size if on_gpu else _ROUGH_CORE_FLOPS * torch.get_num_threads() * team.size
        )
        epochs = min(epochs, 60 * settings.time * rough_speed / (flops_per_image * images))
    # Small batches learn the most per image. A GPU wants larger ones, and gets them while enough steps remain.
    per_device = _SMALLEST_BATCH
    while on_gpu and per_device < _LARGEST_BATCH and images * epochs >= 2 * per_device * team.size * _ENOUGH_STEPS:
        per_device *= 2
    batch_size = settings.batch_size or per_device * team.size
    if batch_size % team.size:
        raise SettingsError(f"--batch-size {batch_size} cannot be shared by {team.size} devices; use a multiple")
    stem = stem_to_freeze(pretrained, math.ceil(images * epochs / batch_size), epochs)
    can_compile = on_gpu and importlib.util.find_spec("triton") and shutil.which("gcc")
    repays_compiling = flops_per_image * images * epochs / team.size > _COMPILE_ABOVE_FLOPS
    return replace(
        settings,
        batch_size=batch_size,
        frozen_stride=stem if settings.frozen_stride is None else settings.frozen_stride,
        compile=bool(can_compile and repays_compiling) if settings.compile is None else settings.compile,
    )


def _wrap_forward(step: Step, settings: TrainSettings, team: Team) -> None:
    if settings.sync_bn and team.size > 1:
        if team.device.type != "cuda":
            raise SettingsError("--sync-bn needs GPUs; leave it out")
        nn.SyncBatchNorm.convert_sync_batchnorm(step.forward)
    if team.size > 1:
        # The step shares batch-norm statistics by itself.
        step.forward = step.parallel = DistributedDataParallel(step.forward, broadcast_buffers=False)
    if settings.compile:
        step.forward = torch.compile(step.forward, dynamic=False)


def _loader_threads(device: torch.device, cached: bool) -> int:
    """A CPU that also trains has few cores to spare, and loading is a small part of its work."""
    cores = usable_cores()
    return max(cores // 8, int(not cached)) if device.type == "cpu" else max(min(cores - 2, 12), 1)
