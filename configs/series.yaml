# Forecast columns of a table in time order. Give data.path, and data.target unless it is every column.
defaults:
  - data: series
  - model: forecaster
  - schedule: cosine

recipe: series  # sets the batch size and the length from the number of windows
optim:
  lr: 1e-3
