# @package _global_

# Five arms, and a deeper model for them.
defaults:
  - override /schedule: cosine

task_name: five_arms
data:
  train:
    arms: 5
model:
  depth: 3
train:
  epochs: 12
