# A small CNN on the packaged MNIST digits.
defaults:
  - data: mnist
  - model: cnn
  - task: classification
  - optim: adamw
  - schedule: onecycle

data:
  batch_size: 128
model:
  strided_stem: true
task:
  loss:
    _target_: torch.nn.CrossEntropyLoss
    label_smoothing: 0.1
optim:
  lr: 1e-2
train:
  epochs: 2
