# YOLOv5m: the rows of yolov5l.yaml, scaled.
extends: yolov5l.yaml
depth_multiple: 0.67
width_multiple: 0.75
