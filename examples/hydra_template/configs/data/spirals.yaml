# Points on interleaved spirals, each to be assigned to its arm.
defaults:
  - custom  # the packaged option for a Dataset of your own

train:
  _target_: src.data.Spirals
  points: 3000
  arms: 3
  seed: 0
val:
  _target_: src.data.Spirals
  points: 600
  arms: ${..train.arms}
  seed: 1
batch_size: 64
