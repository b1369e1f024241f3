"""Small Caffe networks from `data` to `out`, one for each use of a layer, and their oracle."""

import cv2

from tests.support.caffe import layer

SHAPE = (2, 6, 7, 10)


def _convolution(parameters, kind="Convolution", **blobs):
    return layer(kind, f"convolution_param {{ num_output: 6 {parameters} }}", **blobs)


_BRANCH = _convolution("kernel_size: 1", top="a")
_SMALLER = _convolution("kernel_size: 4", top="a")
_DENSE = layer("InnerProduct", "inner_product_param { num_output: 6 }", top="a")

LAYERS = {
    "convolution": _convolution("kernel_size: 3 stride: 2 pad: 1"),
    "convolution by axis": _convolution("kernel_h: 1 kernel_w: 3 stride_h: 2 stride_w: 1 pad: 0"),
    "convolution by pairs": _convolution("kernel_size: 3 kernel_size: 2 pad: 2 pad: 0"),
    "dilated groups": _convolution("kernel_size: 3 dilation: 2 group: 3 bias_term: false"),
    "deconvolution": _convolution(
        "kernel_size: 4 kernel_size: 3 stride: 2 pad: 1", "Deconvolution"
    ),
    "grouped deconvolution": _convolution("kernel_size: 2 stride: 2 group: 3", "Deconvolution"),
    "max pooling": layer("Pooling", "pooling_param { kernel_size: 3 stride: 2 }"),
    "average": layer("Pooling", "pooling_param { pool: AVE kernel_size: 3 stride: 2 pad: 1 }"),
    "floor": layer("Pooling", "pooling_param { kernel_size: 3 stride: 2 ceil_mode: false }"),
    "global pooling": layer("Pooling", "pooling_param { pool: AVE global_pooling: true }"),
    "inner products": _DENSE + layer("InnerProduct", "inner_product_param { num_output: 3 }", "a"),
    "inner product axis": layer("InnerProduct", "inner_product_param { num_output: 3 axis: 2 }"),
    "batch norm": layer("BatchNorm", "batch_norm_param { eps: 0.1 use_global_stats: true }"),
    "scale": layer("Scale"),
    "scale with bias": layer("Scale", "scale_param { bias_term: true }"),
    "scale by row": layer("Scale", "scale_param { axis: 2 }"),
    "squeeze and excite": _DENSE + layer("Scale", "scale_param { axis: 0 }", "data a"),
    "leaky relu": layer("ReLU", "relu_param { negative_slope: 0.1 }"),
    "prelu": layer("PReLU"),
    "shared prelu": layer("PReLU", "prelu_param { channel_shared: true }"),
    "sigmoid": layer("Sigmoid"),
    "lrn": layer("LRN", "lrn_param { local_size: 3 alpha: 0.5 }"),
    "normalize": layer("Normalize", "norm_param { eps: 50 }"),
    "normalize by place": layer(
        "Normalize", "norm_param { across_spatial: false channel_shared: false }"
    ),
    "shared normalize": layer("Normalize", "norm_param { across_spatial: false }"),
    "sum": _BRANCH + layer("Eltwise", "", "data a"),
    "weighted sum": _BRANCH
    + layer("Eltwise", "eltwise_param { coeff: [2, -1, 1] }", "data a data"),
    "product": _BRANCH + layer("Eltwise", "eltwise_param { operation: PROD }", "data a"),
    "maximum": _BRANCH + layer("Eltwise", "eltwise_param { operation: MAX }", "data a"),
    "concat": _BRANCH + layer("Concat", "", "a data"),
    "concat columns": _BRANCH + layer("Concat", "concat_param { axis: -1 }", "a data"),
    "slice": layer("Slice", "slice_param { axis: 2 slice_point: 2 }", top="a b")
    + layer("Concat", "concat_param { axis: 2 }", "b a"),
    "crop": _SMALLER + layer("Crop", "crop_param { offset: 1 offset: 3 }", "data a"),
    "flatten": layer("Flatten", top="a") + layer("Softmax", bottom="a"),
    "reshape": layer("Reshape", "reshape_param { shape { dim: 0 dim: -1 dim: 5 } }", top="a")
    + layer("Softmax", "softmax_param { axis: 2 }", "a"),
    "permute": layer("Permute", "permute_param { order: 0 order: 2 order: 3 order: 1 }"),
    "softmax": layer("Softmax"),
    "in place": _convolution("kernel_size: 1")
    + layer("ReLU", bottom="out")
    + layer("Dropout", "dropout_param { dropout_ratio: 0.5 }", "out"),
}


def opencv_output(prototxt, pictures):
    """What the network's last layer gives."""
    net = cv2.dnn.readNetFromCaffe(str(prototxt), str(prototxt.with_suffix(".caffemodel")))
    net.enableWinograd(False)
    net.setInput(pictures)
    return net.forward()
