"""The docker runner, and the images that it needs."""
