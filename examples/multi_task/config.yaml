# trainer fit config=examples/multi_task/config.yaml
defaults:
  - data: custom
  - schedule: cosine

data:
  train: {_target_: multi_task.points, size: 4000, seed: 0}
  val: {_target_: multi_task.points, size: 1000, seed: 1}
model: {_target_: multi_task.TwoHeads}
task:
  _target_: multi_task.QuadrantAndHeight
  metrics: [accuracy]
optim:
  lr: 1e-2
train:
  epochs: 5
  monitor: val/height
run:
  name: multi_task
