"""Work that is done once and kept: converted sources, and the results of `map`."""
