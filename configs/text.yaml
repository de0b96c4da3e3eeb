# A language model by character, or a classifier of documents. Give data.path.
defaults:
  - data: text
  - schedule: linear

# Sets the batch size, the length and the model's size from the amount of text. For labelled documents it takes
# model=bag_of_words and SGD in place of the two classes below, unless you choose a model or an optimizer.
recipe: text
model:
  _target_: model/transformer
optim:
  _target_: torch.optim.AdamW
  lr: 4e-3
  betas: [0.9, 0.99]
  weight_decay: 0.1
schedule:
  warmup: 0.05
train:
  clip_norm: 1
