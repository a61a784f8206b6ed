"""Accelerate. `prepare` leaves the loader as it is, so it is split once, by batchwire.

torchrun --nproc-per-node 2 examples/with_accelerate.py DATASET CHECKPOINTS
"""

import torch
from accelerate import Accelerator
from torch import nn

import batchwire
import common

arguments = common.parse_arguments()
accelerator = Accelerator(cpu=not torch.cuda.is_available())
loader = batchwire.Loader(
    dataset=arguments.dataset,
    batch_size=common.BATCH_SIZE,
    transforms=common.PIPELINE,
    fields=["image", "label", "index"],
    device=accelerator.device,
)
torch.manual_seed(0)
model = nn.Linear(common.INPUTS, len(loader.dataset.classes))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
accelerator.register_for_checkpointing(loader)
if any(arguments.checkpoints.iterdir()):
    accelerator.load_state(arguments.checkpoints)


def run() -> None:
    step = 0
    for epoch in range(loader.state_dict()["epoch"], common.EPOCHS):
        loader.set_epoch(epoch)
        for batch in loader:
            common.say_samples(accelerator.process_index, batch)
            optimizer.zero_grad()
            scores = model(batch["image"].flatten(1))
            accelerator.backward(nn.functional.cross_entropy(scores, batch["label"]))
            optimizer.step()
            step += 1
            if step == arguments.stop_at:
                accelerator.save_state(arguments.checkpoints)
                return
    common.say_weights(model.parameters())


run()
accelerator.end_training()
