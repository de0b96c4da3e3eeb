# Predict a column of a table. Give data.path and data.target.
defaults:
  - data: table
  - model: tabm
  - schedule: cosine

recipe: table  # sets the batch size, the length and the ensemble's size from the number of rows
optim:
  lr: 5e-3
schedule:
  warmup: 0.05
