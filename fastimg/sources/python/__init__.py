"""Data that is already in Python: columns, arrays and datasets."""
