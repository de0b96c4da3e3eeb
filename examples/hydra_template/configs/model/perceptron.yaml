# Fully connected layers. The sizes of the input and the output come from the data.
defaults:
  - activation: gelu

_target_: src.models.Perceptron
width: 48
depth: 2
