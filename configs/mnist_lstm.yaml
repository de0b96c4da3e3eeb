# An LSTM that reads each MNIST digit row by row.
defaults:
  - mnist_mlp
  - model: recurrent

model:
  width: 64
optim:
  lr: 1e-2
train:
  epochs: 2
  clip_norm: 1
