"""The batch maker and its memory, row orders, read-ahead, and the threaded loop. No torch."""
