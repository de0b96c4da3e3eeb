# @package _global_

# A few steps, to see that everything runs.
task_name: debug
train:
  steps: 5
