# COCO 2017. docs/datasets.md shows how to lay it out. Copy this file to keep the images elsewhere.
path: coco
train: annotations/instances_train2017.json
val: annotations/instances_val2017.json
names: coco.names
