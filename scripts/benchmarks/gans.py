"""The GANs that both sides train: that of examples/dcgan, and one of linear layers."""

from torch import nn

NOISE = 64


def convolutional(width=32):
    """The layers of examples/dcgan, which the peer cannot import without waiting for trainer's imports too."""
    generator = [nn.Linear(NOISE, 2 * width * 49, bias=False), nn.Unflatten(1, (2 * width, 7, 7))]
    generator += [nn.BatchNorm2d(2 * width), nn.ReLU(), nn.ConvTranspose2d(2 * width, width, 4, 2, 1, bias=False)]
    generator += [nn.BatchNorm2d(width), nn.ReLU(), nn.ConvTranspose2d(width, 1, 4, 2, 1), nn.Sigmoid()]
    critic = [nn.Conv2d(1, width, 4, 2, 1), nn.LeakyReLU(0.2), nn.Conv2d(width, 2 * width, 4, 2, 1, bias=False)]
    critic += [nn.BatchNorm2d(2 * width), nn.LeakyReLU(0.2), nn.Flatten(), nn.Linear(2 * width * 49, 1)]
    return nn.ModuleDict({"generator": nn.Sequential(*generator), "critic": nn.Sequential(*critic)})


def linear():
    generator = [nn.Linear(NOISE, 256), nn.ReLU(), nn.Linear(256, 784), nn.Sigmoid(), nn.Unflatten(1, (1, 28, 28))]
    critic = [nn.Flatten(), nn.Linear(784, 256), nn.LeakyReLU(0.2), nn.Linear(256, 1)]
    return nn.ModuleDict({"generator": nn.Sequential(*generator), "critic": nn.Sequential(*critic)})
