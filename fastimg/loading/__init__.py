"""Making batches without torch: their memory, the order of rows, read-ahead, and the threaded loop."""
