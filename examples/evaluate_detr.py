"""Scores the pretrained DETR on COCO, with batchwire in place of its image processor.

python examples/evaluate_detr.py DATASET VAL_JSON
"""

import torch
from transformers import AutoImageProcessor, DetrForObjectDetection

import batchwire
import common
from batchwire import transforms as T

MODEL = "facebook/detr-resnet-50"

arguments = common.parse_detection_arguments(size=800)
processor = AutoImageProcessor.from_pretrained(MODEL)
model = DetrForObjectDetection.from_pretrained(MODEL).eval()
loader = batchwire.Loader(
    dataset=arguments.dataset,
    split="val",
    batch_size=2,
    transforms=[
        T.Resize(arguments.size, max_size=arguments.size * 1333 // 800),
        T.Normalize(processor.image_mean, processor.image_std),
        T.ChannelsFirst(),
        T.PadBatch(),
    ],
    fields=["image", "image_id", "original_size"],
    shuffle=False,
    output="torch",
)
category_ids = range(model.config.num_labels)  # this model's labels are COCO's own ids

results = []
with torch.inference_mode():
    for batch in loader:
        outputs = model(pixel_values=batch["image"], pixel_mask=batch["pixel_mask"])
        found = processor.post_process_object_detection(outputs, 0, batch["original_size"])
        for image_id, each in zip(batch["image_id"], found, strict=True):
            results += common.detections(image_id, each, category_ids)
common.say("mAP", common.mean_average_precision(arguments.annotations, results))
