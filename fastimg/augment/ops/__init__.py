"""One file for each family of transforms: its steps, and their ops with planning and kernels."""
