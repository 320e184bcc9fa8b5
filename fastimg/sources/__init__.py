"""Readers for every kind of input. Each returns a `Source`, which `rows.py` defines.

`detect.open_source` is the entry point. It picks a reader, and then applies `split=`, `columns=`, `limit=`,
`boxes=` and `classes=`. Paths go through `paths.py`, which picks a reader by the files' content.
"""
