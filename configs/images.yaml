# Classify images. Give data.path, a folder with a folder for each class.
defaults:
  - data: images
  - model: resnet
  - schedule: linear

recipe: images  # sets the batch size and the length from the number of images
data:
  flip: true
  shift: 0.07
optim:
  lr: 1e-2
  weight_decay: 0.1
schedule:
  warmup: 0.2
