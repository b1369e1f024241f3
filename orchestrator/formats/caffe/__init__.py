"""Caffe models: a prototxt and a caffemodel, read without Caffe."""
