# Arrays x and y in npz, npy, safetensors or IDX files.
_target_: trainer.data.sources.arrays.Arrays
