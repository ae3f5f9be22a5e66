"""The average precision of a COCO person detector that has seen neither thermal nor fused images.

It needs `pip install transformers timm`, and downloads the detector from Hugging Face. No model may be
trained against it.
"""

import os
from functools import cache

import cv2
import numpy as np

from rtfuse.imaging.colour import to_bgr

_DETECTOR_NAME = "facebook/detr-resnet-50"
_COCO_PERSON_CLASS = 1
_MIN_SCORE, _MIN_IOU = 0.05, 0.5
MIN_HEIGHT_PX = 30
"""A shorter person is not required, and a shorter detection is not a false positive."""


@cache
def _load_detector():
    os.environ.setdefault("USE_HUB_KERNELS", "NO")  # they are for GPUs, and need another package
    from transformers import DetrForObjectDetection, DetrImageProcessor

    model = DetrForObjectDetection.from_pretrained(_DETECTOR_NAME).eval().requires_grad_(False)
    return DetrImageProcessor.from_pretrained(_DETECTOR_NAME, do_resize=False), model


def detect_people(image):
    """Return the scores and the (x0, y0, x1, y1) boxes of the people in `image`, which is not resized."""
    preprocess, model = _load_detector()
    outputs = model(**preprocess(images=cv2.cvtColor(to_bgr(image), cv2.COLOR_BGR2RGB), return_tensors="pt"))
    scores = outputs.logits[0].softmax(-1)[:, _COCO_PERSON_CLASS].numpy()
    centre, size = outputs.pred_boxes[0].numpy().reshape(-1, 2, 2).swapaxes(0, 1) * image.shape[1::-1]
    return scores[scores > _MIN_SCORE], np.hstack([centre - size / 2, centre + size / 2])[scores > _MIN_SCORE]


def _compute_ious(box, boxes):
    sides = np.minimum(box[2:], boxes[:, 2:]) - np.maximum(box[:2], boxes[:, :2])
    intersections = sides.clip(0).prod(1)
    return intersections / (
        (box[2:] - box[:2]).prod() + (boxes[:, 2:] - boxes[:, :2]).prod(1) - intersections
    )


def compute_average_precision(scenes):
    """Return the area under the precision-recall curve of `scenes`: (scores, boxes, true boxes) each."""
    detections, person_count = [], 0
    for scores, boxes, true_boxes in scenes:
        remaining = np.reshape(true_boxes, (-1, 4)).astype(float)
        person_count += np.count_nonzero(remaining[:, 3] - remaining[:, 1] >= MIN_HEIGHT_PX)
        for index in np.argsort(-scores):
            box, ious = boxes[index], _compute_ious(boxes[index], remaining)
            if is_match := ious.max(initial=0) >= _MIN_IOU:
                box, remaining = remaining[ious.argmax()], np.delete(remaining, ious.argmax(), 0)
            if box[3] - box[1] >= MIN_HEIGHT_PX:
                detections.append((scores[index], is_match))
    matches = np.array([is_match for _, is_match in sorted(detections, reverse=True)], bool)
    precisions = matches.cumsum() / (1 + np.arange(len(matches)))
    return float(np.maximum.accumulate(precisions[::-1])[::-1][matches].sum() / person_count)
