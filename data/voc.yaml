# Pascal VOC 2007 and 2012, tested on 2007 as is the custom. docs/datasets.md shows how to lay it out.
path: VOCdevkit
train:
  - VOC2007/ImageSets/Main/trainval.txt
  - VOC2012/ImageSets/Main/trainval.txt
val: VOC2007/ImageSets/Main/test.txt
names: voc.names
