# An autoencoder or, with model.variational, a VAE.
_target_: trainer.models.autoencoder.Autoencoder
