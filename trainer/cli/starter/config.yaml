# A starter config. Try it with `trainer check config={name}`, then train with `trainer fit config={name}`.
# Any key can also be set on the command line, as in optim.lr=3e-4. `trainer list` shows the other options.
defaults:
  - data: mnist         # arrays for npz, npy or safetensors files; custom for a Dataset of your own
  - task: auto          # classification or regression, inferred from the target
  - optim: adamw
  - schedule: cosine

model:
  _target_: {module}.Net  # the class in {module}.py
  hidden: 128           # any argument of its constructor; in_features and out_features come from the data

data:
  # path: train.npz     # with data: arrays, a file with the arrays x and y
  batch_size: 64

optim:
  lr: 1e-3

train:
  epochs: 3
  # patience: 3         # stop after this many evaluations without a better val/loss

seed: 0
