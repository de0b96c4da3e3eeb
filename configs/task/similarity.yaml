# Whether two inputs are alike, through one shared model.
_target_: trainer.tasks.similarity.Similarity
