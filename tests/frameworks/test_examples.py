"""Each example in two real processes: stopped and resumed, it ends as an uninterrupted run does."""

import os
import re
import subprocess
import sys

import pytest

from harness import AUGMENT, REPOSITORY, free_port, joined


def run(script, url, dataset, folder, stop_at=None):
    folder.mkdir(exist_ok=True)
    launcher = []
    if script in ("language_model", "with_accelerate", "with_transformers"):
        address = ["--master-addr", "127.0.0.1", "--master-port", str(free_port())]
        launcher = ["-m", "torch.distributed.run", "--nproc-per-node", "2", *address]
    command = [sys.executable, *launcher, REPOSITORY / f"examples/{script}.py", dataset, folder]
    result = subprocess.run(
        command + ["--stop-at", str(stop_at)] * bool(stop_at),
        env={**os.environ, "BATCHWIRE_URL": url, "HF_HUB_OFFLINE": "1"},
        capture_output=True,
        text=True,
        cwd=folder.parent,
    )
    assert result.returncode == 0, result.stderr[-4000:]
    ranks = [re.findall(rf"^rank {rank} samples (.*)", result.stdout, re.M) for rank in (0, 1)]
    steps = [[list(map(int, line.split())) for line in lines] for lines in ranks]
    return steps, set(re.findall(r"^weights (.*)", result.stdout, re.M)), result.stdout


def expected_steps(server, dataset, world_size, most_steps=None, **arguments):
    ranks = [[], []]
    for rank in range(world_size):
        loader = server.loader(
            dataset, fields=["index"], rank=rank, world_size=world_size, **arguments
        )
        ranks[rank] = [joined([b]) for _ in range(3) for b in list(loader)[:most_steps]]
    return ranks


def check_resumed(script, server, dataset, tmp_path, expected, stops):
    steps, weights, output = run(script, server.url, dataset, tmp_path / "whole")
    assert (steps, len(weights)) == (expected, 1)
    parts = [run(script, server.url, dataset, tmp_path / "parts", stop) for stop in (*stops, None)]
    assert [[s for part in parts for s in part[0][rank]] for rank in (0, 1)] == expected
    assert parts[-1][1] == weights
    return output


def test_a_language_model_under_torchrun(serve, tmp_path):
    (tmp_path / "text").mkdir()
    for name in ("train", "val"):
        (tmp_path / f"text/{name}.txt").write_text("the quick brown fox " * 97)
    server = serve(tmp_path / "text")
    output = check_resumed(
        "language_model", server, "text", tmp_path, expected_steps(server, "text", 2), [8]
    )
    losses = re.findall(r"validation loss (\S+) over 12", output)  # all of it, on one rank
    assert len(losses) == 3
    assert float(losses[-1]) < float(losses[0]) / 2


def test_lightning_resumes_in_mid_epoch_and_at_its_end(server, tmp_path):
    expected = expected_steps(server, "pets", 2, most_steps=5)
    check_resumed("with_lightning", server, "pets", tmp_path, expected, [7, 10])


def test_accelerate(server, tmp_path):
    check_resumed(
        "with_accelerate", server, "pets", tmp_path, expected_steps(server, "pets", 2), [9]
    )


def test_the_hugging_face_trainer(server, tmp_path):
    check_resumed(
        "with_transformers", server, "pets", tmp_path, expected_steps(server, "pets", 2), [6]
    )


def test_jax(server, tmp_path):
    expected = expected_steps(server, "pets", 1, pad_last=True)
    check_resumed("with_jax", server, "pets", tmp_path, expected, [15])


@pytest.mark.parametrize("ending", ["validation_end", "fit_end"])
def test_lightning_goes_on_from_a_finished_epoch(server, tmp_path, ending):
    import lightning
    import torch

    seen = []

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(1))

        def training_step(self, batch):
            seen.extend(batch["index"].tolist())
            return self.weight.sum()

        def validation_step(self, batch):
            pass

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def fit(epochs, checkpoint=None):
        loaders = [
            server.loader("pets", s, fields=["index"], output="torch") for s in ("train", "val")
        ]
        trainer = lightning.Trainer(max_epochs=epochs, logger=False, default_root_dir=tmp_path)
        trainer.fit(Model(), *loaders, ckpt_path=checkpoint)
        return trainer

    first = fit(1)
    first.save_checkpoint(tmp_path / "end.ckpt")
    fit(
        3,
        tmp_path / "end.ckpt" if ending == "fit_end" else first.checkpoint_callback.best_model_path,
    )
    reference = server.loader("pets", fields=["index"], transforms=AUGMENT)
    assert seen == [index for _ in range(3) for index in joined(reference)]
