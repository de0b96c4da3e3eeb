# A language model by character, or a classifier of documents. Give data.path.
defaults:
  - data: text
  - model: transformer
  - schedule: linear

recipe: text  # sets the batch size, the length and the model's size from the amount of text
optim:
  lr: 4e-3
  betas: [0.9, 0.99]
  weight_decay: 0.1
schedule:
  warmup: 0.05
train:
  clip_norm: 1
