# Submit a job to Slurm, and follow it.
name: slurm
