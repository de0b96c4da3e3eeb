# trainer fit config=examples/moco/config.yaml
defaults:
  - data: mnist
  - optim: sgd
  - schedule: cosine

data:
  batch_size: 128
  drop_last: true  # the queue takes only full batches
model: {_target_: moco.Moco}
task:
  _target_: moco.Contrastive
  whole_batch: true  # each call moves the queue and the key encoder, so a batch must not be cut
optim:
  lr: 0.03
  momentum: 0.9
train:
  epochs: 3
run:
  name: moco
