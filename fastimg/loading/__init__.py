"""Row orders, read-ahead, and the threaded loop over any source of batches."""
