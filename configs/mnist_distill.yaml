# An MLP on MNIST that learns from an earlier run. Give task.teacher, such as a run of config=mnist.
defaults:
  - mnist_mlp
  - task: distillation
