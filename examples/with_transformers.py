"""The Hugging Face Trainer, with gradient accumulation and its own checkpoints.

torchrun --nproc-per-node 2 examples/with_transformers.py DATASET CHECKPOINTS
"""

from typing import Any

import torch
import transformers
from torch import nn

import batchwire
import common

arguments = common.parse_arguments()
loader = batchwire.Loader(
    dataset=arguments.dataset,
    batch_size=common.BATCH_SIZE,
    transforms=common.PIPELINE,
    fields=["image", "label", "index"],
    output="torch",
)


class Trainer(transformers.Trainer):
    def get_train_dataloader(self) -> batchwire.Loader:
        return loader

    def get_resumed_dataloader(self, dataloader: batchwire.Loader, num_batches: int) -> Any:
        dataloader.skip(num_batches)
        return dataloader


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.network = nn.Linear(common.INPUTS, len(loader.dataset.classes))

    def forward(self, image: Any, label: Any, index: Any) -> dict[str, Any]:
        common.say_samples(settings.process_index, {"index": index})
        return {"loss": nn.functional.cross_entropy(self.network(image.flatten(1)), label)}


class Stop(transformers.TrainerCallback):
    def on_step_end(self, settings: Any, state: Any, control: Any, **others: Any) -> None:
        if state.global_step == arguments.stop_at:
            control.should_save = control.should_training_stop = True


settings = transformers.TrainingArguments(
    arguments.checkpoints,
    num_train_epochs=common.EPOCHS,
    gradient_accumulation_steps=2,
    use_cpu=not torch.cuda.is_available(),
    disable_tqdm=True,
    report_to="none",
)
torch.manual_seed(0)
model = Classifier()
trainer = Trainer(model, settings, callbacks=[Stop()])
trainer.train(resume_from_checkpoint=any(arguments.checkpoints.iterdir()))
common.say_weights(model.parameters())
trainer.accelerator.end_training()
