# A small residual network, for images.
_target_: trainer.models.resnet.ResNet
