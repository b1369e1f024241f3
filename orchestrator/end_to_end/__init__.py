"""Engines that take a frame and give detections: preprocessing and NMS inside the graph."""
