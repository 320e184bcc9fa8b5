"""One module per kind of input, all giving the same rows."""
