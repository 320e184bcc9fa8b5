"""Reading a store, in layers: its files, the Zarr arrays in those, its columns, and its rows."""
