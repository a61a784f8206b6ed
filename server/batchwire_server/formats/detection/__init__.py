"""Images with objects: `coco`, `yolo` and `voc`.

Each format finds its files and reads them into `annotations`, which are flat arrays. `source`
serves those, with the rules in `boxes` and `frames`. `sidecars` pairs images with a file each.
"""
