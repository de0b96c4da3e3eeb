# The sizes and schedule of nanoGPT's CPU recipe for Tiny Shakespeare, on this package's transformer.
defaults:
  - data: text
  - model: transformer
  - schedule: cosine

data: {context: 64, batch_size: 12}
model: {depth: 4, width: 128, heads: 4, positions: learned}
optim: {lr: 1e-3, betas: [0.9, 0.99], weight_decay: 0.1}
schedule: {warmup: 100, final: 0.1}
train: {steps: 2000, clip_norm: 1, eval_every: 2000}
