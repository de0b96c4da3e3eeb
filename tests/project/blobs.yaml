defaults:
  - data: arrays
  - task: classification
  - optim: adamw
  - schedule: constant
model:
  _target_: nets.Mlp
data:
  path: blobs.npz
  batch_size: 16
optim:
  lr: 1e-2
train:
  epochs: 3
  log_every: 1
