"""A GAN by Lightning's manual optimisation: `peer_gan.py MODEL EPOCHS WORKERS`."""

import sys

import digits
import gans
import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch.nn.functional import softplus


class Adversarial(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model
        self.automatic_optimization = False

    def training_step(self, batch, _):
        real, critic, generator = batch[0], self.model.critic, self.model.generator
        critic_optimizer, generator_optimizer = self.optimizers()
        with self.toggled_optimizer(critic_optimizer):
            fake = generator(torch.randn(len(real), gans.NOISE))
            critic_loss = softplus(-critic(real)).mean() + softplus(critic(fake.detach())).mean()
            self.update(critic_optimizer, critic_loss)
        with self.toggled_optimizer(generator_optimizer):
            generator_loss = softplus(-critic(generator(torch.randn(len(real), gans.NOISE)))).mean()
            self.update(generator_optimizer, generator_loss)
        self.log_dict({"critic": critic_loss, "generator": generator_loss})

    def update(self, optimizer, loss):
        optimizer.zero_grad()
        self.manual_backward(loss)
        optimizer.step()

    def configure_optimizers(self):
        rates = {self.model.critic: 2e-4, self.model.generator: 1e-3}
        return [torch.optim.Adam(net.parameters(), rate, betas=(0.5, 0.999)) for net, rate in rates.items()]


if __name__ == "__main__":
    lightning.seed_everything(0)
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=int(sys.argv[2]),
        callbacks=[ModelCheckpoint("out")],
        logger=CSVLogger("out"),
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Adversarial(getattr(gans, sys.argv[1])()), digits.loader("train", int(sys.argv[3])))
