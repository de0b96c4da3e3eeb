# Your own torch Dataset or IterableDataset, under data.train.
_target_: trainer.data.sources.custom.Custom
