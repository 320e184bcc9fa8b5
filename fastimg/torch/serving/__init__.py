"""The two paths from a dataset to a batch."""
