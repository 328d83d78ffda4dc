# YOLOv5l, the architecture of releases 6.0 and 7.0 at full scale. The other sizes extend this file.
# A row is [from, number, module, args]; `darktorch info --cfg yolov5l` shows what each becomes.
nc: 80
depth_multiple: 1.0
width_multiple: 1.0
anchors: # width, height pairs for strides 8, 16 and 32
  - [10, 13, 16, 30, 33, 23]
  - [30, 61, 62, 45, 59, 119]
  - [116, 90, 156, 198, 373, 326]

backbone:
  # Stem, to stride 4 (rows 0 to 2)
  - [-1, 1, Conv, [64, 6, 2, 2]]
  - [-1, 1, Conv, [128, 3, 2]]
  - [-1, 3, C3, [128]]
  # Stride 8 (rows 3 and 4)
  - [-1, 1, Conv, [256, 3, 2]]
  - [-1, 6, C3, [256]]
  # Stride 16 (rows 5 and 6)
  - [-1, 1, Conv, [512, 3, 2]]
  - [-1, 9, C3, [512]]
  # Stride 32, ending in pyramid pooling (rows 7 to 9)
  - [-1, 1, Conv, [1024, 3, 2]]
  - [-1, 3, C3, [1024]]
  - [-1, 1, SPPF, [1024, 5]]

head:
  # Up to stride 16 (rows 10 to 13)
  - [-1, 1, Conv, [512, 1, 1]]
  - [-1, 1, nn.Upsample, [None, 2, nearest]]
  - [[-1, 6], 1, Concat, [1]]
  - [-1, 3, C3, [512, False]]
  # Up to stride 8, for small objects (rows 14 to 17)
  - [-1, 1, Conv, [256, 1, 1]]
  - [-1, 1, nn.Upsample, [None, 2, nearest]]
  - [[-1, 4], 1, Concat, [1]]
  - [-1, 3, C3, [256, False]]
  # Down to stride 16, for medium objects (rows 18 to 20)
  - [-1, 1, Conv, [256, 3, 2]]
  - [[-1, 14], 1, Concat, [1]]
  - [-1, 3, C3, [512, False]]
  # Down to stride 32, for large objects (rows 21 to 23)
  - [-1, 1, Conv, [512, 3, 2]]
  - [[-1, 10], 1, Concat, [1]]
  - [-1, 3, C3, [1024, False]]
  - [[17, 20, 23], 1, Detect, [nc, anchors]]
