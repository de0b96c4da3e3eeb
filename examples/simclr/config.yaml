# trainer fit config=examples/simclr/config.yaml
# With data.batch_size=4096 train.micro_batch_size=64, each image has 8,190 negatives in the memory of 64.
defaults:
  - data: mnist
  - schedule: cosine

data:
  batch_size: 256
model: {_target_: simclr.encoder}
task: {_target_: simclr.Contrastive}
optim:
  lr: 3e-3
train:
  epochs: 5
run:
  name: simclr
