"""The store on disk: layout, metadata, checksums and atomic files. See docs/reference/format.md."""
