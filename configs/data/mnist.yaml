# The 70,000 handwritten digits that ship with trainer.
_target_: trainer.data.sources.mnist.Mnist
