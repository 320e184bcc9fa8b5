"""The dataset classes that users make."""
