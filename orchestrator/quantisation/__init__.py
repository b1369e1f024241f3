"""The host side of INT8: calibration, the choice of FP16 layers, and the accuracy gate."""
