# Give back the input, as an autoencoder or VAE does.
_target_: trainer.tasks.reconstruction.Reconstruction
