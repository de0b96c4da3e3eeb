# An MLP on MNIST.
defaults:
  - data: mnist
  - model: mlp
  - schedule: onecycle

data:
  batch_size: 128
optim:
  lr: 5e-3
train:
  epochs: 5
