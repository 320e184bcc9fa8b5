"""The cache folder's contents: the stores that `load` and `map` make, and the file cache of decoded images."""
