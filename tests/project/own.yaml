defaults:
  - data: custom
model:
  _target_: nets.Mlp
data:
  train:
    _target_: sets.Points
  batch_size: 8
train:
  epochs: 2
  log_every: 1
