from torch import nn


class Perceptron(nn.Sequential):
    def __init__(self, in_features, out_features, width, depth, activation):
        layers = []
        for inputs in [in_features] + [width] * (depth - 1):
            layers += [nn.Linear(inputs, width), activation()]
        super().__init__(*layers, nn.Linear(width, out_features))
