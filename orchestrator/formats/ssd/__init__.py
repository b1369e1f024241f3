"""SSD detectors from the TensorFlow 1 Object Detection API."""
