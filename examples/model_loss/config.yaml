# trainer fit config=examples/model_loss/config.yaml
defaults:
  - data: custom
  - task: model_loss

data:
  train: {_target_: counting.sequences, size: 2000, seed: 0}
  val: {_target_: counting.sequences, size: 200, seed: 1}
  batch_size: 32
model: {_target_: counting.tiny_gpt2}
task:
  metrics: [accuracy, perplexity]
optim:
  lr: 5e-3
train:
  epochs: 2
run:
  name: model_loss
