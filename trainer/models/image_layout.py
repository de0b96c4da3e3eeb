from torch import Tensor


def channels_first(images: Tensor, dims: tuple[str, ...]) -> Tensor:
    """A batch of images as convolutions take it, from the schema's names for its dimensions."""
    if images.ndim == 3:
        return images[:, None]
    return images.permute(0, 3, 1, 2) if dims[-1] == "channel" else images
