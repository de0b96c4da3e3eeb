epochs: 8
monitor: val/accuracy
patience: 4
