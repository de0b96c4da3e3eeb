# A variational autoencoder on MNIST.
defaults:
  - mnist_mlp
  - model: autoencoder
  - task: reconstruction

model:
  variational: true
task:
  loss: BCEWithLogitsLoss
