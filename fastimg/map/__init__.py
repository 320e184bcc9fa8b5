"""`Store.map` and `Store.filter`, and the fingerprints of functions that their results are cached by."""
