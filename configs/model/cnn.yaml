# A small convolutional network, for images.
_target_: trainer.models.cnn.Cnn
