"""Trees of image files: folders, tar and zip archives, which are all laid out by the same rules."""
