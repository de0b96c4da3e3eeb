# A folder of images for each class, or a table with a column of paths.
_target_: trainer.data.sources.images.Images
