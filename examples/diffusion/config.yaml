# trainer fit config=examples/diffusion/config.yaml
# Afterwards, trainer.load(RUN).model.sample(1000) draws points.
defaults:
  - data: custom
  - schedule: cosine

data:
  train: {_target_: diffusion.ring, size: 25600, seed: 0}
  val: {_target_: diffusion.ring, size: 2000, seed: 1}
  batch_size: 256
model: {_target_: diffusion.Denoiser}
task: {_target_: diffusion.Denoising}
optim:
  lr: 1e-2
train:
  epochs: 10
  ema: 0.98
run:
  name: diffusion
