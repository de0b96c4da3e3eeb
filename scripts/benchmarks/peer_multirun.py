"""One trial of the MLP in Lightning, for Hydra's multirun."""

import hydra
import peer_lightning


@hydra.main(version_base="1.3")
def main(config):
    peer_lightning.fit_digits("mlp", epochs=3, workers=0, lr=config.lr, folder=f"out/lr-{config.lr}")


if __name__ == "__main__":
    main()
