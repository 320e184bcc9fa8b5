"""The public `Store`, and the two functions that return one: `open` and `load`."""
