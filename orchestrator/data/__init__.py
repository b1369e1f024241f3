"""Input images: finding, preprocessing and batching them, and their labels."""
