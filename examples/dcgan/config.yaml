# trainer fit config=examples/dcgan/config.yaml
defaults:
  - data: mnist
  - optim: adam

data:
  val_fraction: 0  # a GAN's losses say little of its quality; look at the samples
model: {_target_: dcgan.Gan}
task: {_target_: dcgan.Adversarial}
optim:
  lr: 2e-4
  betas: [0.5, 0.999]
  phases:
    critic: {match: "critic.*"}
    generator: {match: "generator.*", lr: 1e-3}
callbacks:
  samples: {_target_: dcgan.SaveSamples, every: 500}
train:
  epochs: 2
run:
  name: dcgan
