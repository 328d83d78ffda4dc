"""Runs that are killed, stopped, starved of disk or spread over processes."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch
from helpers import ROOT, python, run_python, small_cfg, write

import darktorch
from darktorch.errors import DatasetError, SettingsError
from darktorch.training.loop import Loop
from darktorch.weights.load import open_weights
from darktorch.workflows.folders import new_folder

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
LAST = Path("out/weights/last.pt")


def wait_for(condition, process):
    deadline = time.monotonic() + 120
    while not condition():
        assert process.poll() is None, "the run ended early"
        assert time.monotonic() < deadline
        time.sleep(0.005)


def rows(folder):
    path = Path(folder, "results.csv")
    return [line.split(",")[:7] for line in path.read_text().splitlines()] if path.exists() else []


@posix_only
def test_t4_killed_stopped_and_resumed_equals_unbroken(shapes):
    cfg = write("m.cfg", small_cfg().replace("[route]\nlayers=-1,3\n", "[route]\nlayers=-1,3\n[dropout]\n"))
    flags = [ROOT / "train.py", "--data", shapes, "--cfg", cfg, "--epochs", 12, "--device", "cpu"]
    run_python(*flags, "--output", "unbroken")

    resume = [ROOT / "train.py", "--resume", LAST]
    for arguments, epochs, number in (
        ([*flags, "--output", "out"], 2, signal.SIGKILL),
        (resume, 5, signal.SIGTERM),
        (resume, 8, signal.SIGINT),
    ):
        process = subprocess.Popen(**python(*arguments), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        wait_for(lambda epochs=epochs: len(rows("out")) > epochs, process)
        time.sleep(0.03)
        process.send_signal(number)
        said = process.communicate(timeout=60)[0]
        assert process.returncode != 0
        assert "Traceback" not in said
        assert number == signal.SIGKILL or "--resume" in said
    run_python(*resume)
    for name in ("last.pt", "best.pt"):
        ours, theirs = (open_weights(Path(folder, "weights", name)).tensors for folder in ("out", "unbroken"))
        assert all(torch.equal(ours[key], theirs[key]) for key in theirs)
    assert rows("out") == rows("unbroken")


@pytest.mark.parametrize("epoch", [2, 3], ids=["midway", "last"])
def test_t4_a_stop_cuts_a_validation_short_and_resuming_repeats_it(shapes, cfg, epoch, monkeypatch):
    settings = {"data": shapes, "cfg": cfg, "epochs": 3, "validate_every": 1, "device": "cpu"}
    darktorch.train(**settings, output="unbroken")
    validate, scored = Loop.validate, []

    def stopped_validate(self, *arguments):
        self.stop.made = len(self.history) + 1 == epoch
        scored.append(validate(self, *arguments))
        return scored[-1]

    with monkeypatch.context() as patch:
        patch.setattr(Loop, "validate", stopped_validate)
        stopped = darktorch.train(**settings, output="out")
    assert (stopped.metrics, len(stopped.history)) == (None, epoch - 1)
    assert [len(each.predictions.scores) > 0 for each in scored[-2:]] == [True, False]
    darktorch.train(resume=LAST)
    assert rows("out") == rows("unbroken")
    assert Path("out/weights/best.weights").read_bytes() == Path("unbroken/weights/best.weights").read_bytes()


SAVING_FOREVER = """
import os, random, signal, sys, time, torch
from pathlib import Path
from darktorch.weights.checkpoint import write_checkpoint
from darktorch.weights.load import open_weights
torch.set_num_threads(1)
trained, path = open_weights(Path(sys.argv[1])), Path("last.pt")
write_checkpoint(trained, path)
random.seed(0)
for _ in range(20):
    child = os.fork()
    while not child:
        write_checkpoint(trained, path, {"bulk": torch.zeros(500_000)})
    time.sleep(random.uniform(0.005, 0.05))
    os.kill(child, signal.SIGKILL)
    os.waitpid(child, 0)
    open_weights(path)
print(len(list(Path().glob(".*.partial"))))
"""


@posix_only
def test_t4_twenty_kills_while_saving_never_leave_an_unreadable_checkpoint(trained):
    assert int(run_python("-c", SAVING_FOREVER, trained.best)) > 0, "no kill landed within a write"


@posix_only
def test_t4_a_full_disk_keeps_the_last_checkpoint(command, shapes, cfg, monkeypatch):
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    monkeypatch.setattr(
        "darktorch.report.training.Monitor.update",
        lambda *_: resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1])),
    )
    try:
        status, said = command("train", "--data", shapes, "--cfg", cfg, "--epochs", 2, "--notest", "--output", "out")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (status, os.strerror(errno.EFBIG) in said) == (1, True)
    assert os.listdir("out/weights") == ["last.pt"]
    monkeypatch.setattr("darktorch.report.training.Monitor.update", lambda *_: None)
    assert len(darktorch.train(resume=True, output="out").history) == 2


def test_resume_refuses_changed_classes_and_changed_settings(trained, shapes):
    shutil.copytree(trained.folder, "runs/train/1")
    shutil.copytree(shapes.parent, "moved")
    with pytest.raises(SettingsError, match="own epochs, 40"):
        darktorch.train(resume=True, epochs=50)
    assert darktorch.train(resume=True, data="moved/shapes.data").metrics.map == pytest.approx(trained.metrics.map)
    write("moved/shapes.names", "square\ncircle\ntriangle\nstar\ncross\n")
    with pytest.raises(DatasetError, match="classes have changed"):
        darktorch.train(resume=True, data="moved/shapes.data")


def test_a_stored_run_of_format_1_resumes(shapes):
    shutil.copytree(ROOT / "tests/stored/format-1", "run")
    assert [row.epoch for row in darktorch.train(resume="run", data=shapes).history] == [1, 2, 3, 4]


def test_runs_started_together_never_share_a_folder():
    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(new_folder, [Path("runs")] * 64))) == 64


EACH_RANK = """
import os, sys, torch, darktorch
from darktorch.training.loop import Loop
from utils.utils import compute_loss
run = Loop.run
def run_and_record(self, after_epoch):
    run(self, after_epoch)
    torch.save([self.step.optimizer.weights, self.step.statistics], f"rank{os.environ['RANK']}.pt")
    parallel = self.step.parallel
    compute_loss(parallel(torch.rand(1, 3, 96, 96)), torch.tensor([[0, 1, 0.5, 0.5, 0.2, 0.2]]), parallel)[0].backward()
Loop.run = run_and_record
darktorch.train(data=sys.argv[1], cfg=sys.argv[2], epochs=40, batch_size=8, device="cpu", output="out")
"""


def test_t6_two_ranks_agree_learn_and_score_as_one_process(shapes, cfg, trained):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    run_python(*launcher, write("ranks.py", EACH_RANK), shapes, cfg)
    assert all(map(torch.equal, torch.load("rank0.pt"), torch.load("rank1.pt")))
    reported = json.loads(Path("out/metrics.json").read_text())
    assert reported["images"] == 11
    assert reported["map"] == pytest.approx(
        darktorch.evaluate(weights="out/weights/best.pt", device="cpu").map, abs=1e-6
    )
    assert float(rows("out")[-1][1]) == pytest.approx(trained.history[-1].box_loss, rel=0.2)
    assert not Path("out/1").exists()


@posix_only
def test_t6_when_one_rank_dies_the_other_exits(shapes, cfg):
    flags = ["--data", shapes, "--cfg", cfg, "--epochs", 5000, "--device", "cpu,cpu", "--output", "out"]
    process = subprocess.Popen(**python(ROOT / "train.py", *flags), stderr=subprocess.DEVNULL)
    try:
        wait_for(LAST.exists, process)
        ranks = [child for child in psutil.Process(process.pid).children() if "RANK" in child.environ()]
        assert len(ranks) == 2
        ranks[1].kill()
        assert process.wait(60) == 1
        assert not ranks[0].is_running()
    finally:
        process.terminate()
