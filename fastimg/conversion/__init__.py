"""From a source to a store: decode into parts, pack the parts into shards, publish."""
