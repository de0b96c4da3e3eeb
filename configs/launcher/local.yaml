# Train on this machine.
name: local
