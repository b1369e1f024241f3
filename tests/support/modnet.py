"""A small network of MODNet's architecture with random weights, as PyTorch exports one."""

import numpy as np

from orchestrator.graph.builder import GraphBuilder
from orchestrator.graph.graph import Weight


def write_modnet(folder, size=None, seed=0):
    """Write `modnet/modnet.onnx` under `folder`, fixed at (width, height) or else dynamic."""
    path = folder / "modnet" / "modnet.onnx"
    _Export(seed).network(*(size or ("width", "height"))).save(path)
    return path


class _Export:
    """A feature map is a pair: its tensor's name and its channel count."""

    def __init__(self, seed):
        self.builder = GraphBuilder("torch-jit-export", opset=11)
        self.random = np.random.default_rng(seed)
        self.count = 0

    def network(self, width, height):
        image = (self.builder.input("input", [1, 3, height, width]), 3)
        features = [self.conv(image, 8, 3, stride=2, norm=False)]
        for channels in (12, 16, 24, 32):
            features.append(self.inverted_residual(features[-1], channels))
        enc2x, enc4x, *_, enc32x = features

        lr16x = self.conv(self.resize(self.squeeze_and_excite(enc32x), "Mul", 2), 24, 5)
        lr8x = self.conv(self.resize(lr16x, "Mul", 2), 16, 5)
        lr4x = self.resize(lr8x, "Mul", 2)

        enc2x = self.conv(enc2x, 8, 1)
        hr4x = self.conv(self.concat(self.resize(image, "Div", 2), enc2x), 8, 3, stride=2)
        hr4x = self.conv(self.concat(hr4x, self.conv(enc4x, 8, 1)), 16, 3)
        hr4x = self.conv(self.concat(hr4x, lr4x, self.resize(image, "Div", 4)), 8, 3)
        hr2x = self.conv(self.concat(self.resize(hr4x, "Mul", 2), enc2x), 8, 3)

        lr2x = self.resize(self.conv(lr4x, 8, 5), "Mul", 2)
        fused = self.resize(self.conv(self.concat(lr2x, hr2x), 8, 3), "Mul", 2)
        logits, _ = self.plain_conv(self.conv(self.concat(fused, image), 4, 3), 1, 1)
        self.builder.node("Sigmoid", [logits], "output")
        self.builder.output("output", [1, 1, height, width])
        return self.builder.finish()

    def inverted_residual(self, source, channels):
        wide = self.conv(source, 2 * source[1], 1, norm=False)
        name, count = self.plain_conv(wide, wide[1], 3, stride=2, group=wide[1])
        return self.plain_conv((self.builder.clip(name, 0, 6, self.name()), count), channels, 1)

    def squeeze_and_excite(self, source):
        name, channels = source
        batch = self.node("Unsqueeze", self.side(name, 0), axes=[0])
        flat = self.node("Concat", batch, self.integers([channels]), axis=0)
        gate = self.node("Reshape", self.node("GlobalAveragePool", name), flat)
        # PyTorch stores equal weights once, and reaches them again through an Identity.
        matrix = self.weight(channels, channels, fan_in=channels)
        gate = self.node("Relu", self.node("MatMul", gate, matrix))
        gate = self.node("Sigmoid", self.node("MatMul", gate, self.node("Identity", matrix)))
        shape = self.node("Concat", batch, self.integers([channels, 1, 1]), axis=0)
        return self.node("Mul", name, self.node("Reshape", gate, shape)), channels

    def resize(self, source, op, factor):
        name, channels = source
        sides = [self.node(op, self.side(name, axis), self.integers(factor)) for axis in (2, 3)]
        sides = self.node("Concat", *(self.node("Unsqueeze", s, axes=[0]) for s in sides), axis=0)
        leading = self.node("Slice", self.node("Shape", name), *map(self.integers, ([0], [2], [0])))
        sizes = self.node("Concat", leading, self.node("Cast", sides, to=7), axis=0)
        unused = self.builder.constant(self.name(), [])
        mode = {"mode": "linear", "coordinate_transformation_mode": "pytorch_half_pixel"}
        return self.node("Resize", name, unused, unused, sizes, **mode), channels

    def conv(self, source, channels, size, stride=1, norm=True):
        name, _ = self.plain_conv(source, channels, size, stride)
        return self.node("Relu", self.ib_norm(name, channels) if norm else name), channels

    def ib_norm(self, name, channels):
        """Batch norm on the first half of the channels, and instance norm on the second."""
        half = channels // 2
        first, second = (self.builder.slice(name, 1, i, i + half, self.name()) for i in (0, half))
        scale, bias, mean, variance = (
            self.builder.constant(self.name(), self.random.uniform(low, low + 1, half))
            for low in (0.5, -0.5, -0.5, 0.5)
        )
        ones, zeros = (self.builder.constant(self.name(), [value] * half) for value in (1, 0))
        return self.node(
            "Concat",
            self.node("BatchNormalization", first, scale, bias, mean, variance),
            self.node("InstanceNormalization", second, ones, zeros, epsilon=1e-5),
            axis=1,
        )

    def plain_conv(self, source, channels, size, stride=1, group=1):
        name, inputs = source[0], source[1] // group
        kernel = self.weight(channels, inputs, size, size, fan_in=inputs * size * size)
        window = {"kernel_shape": [size] * 2, "strides": [stride] * 2, "pads": [size // 2] * 4}
        bias = self.weight(channels, fan_in=50)
        return self.node("Conv", name, kernel, bias, group=group, **window), channels

    def concat(self, *sources):
        names, counts = zip(*sources, strict=True)
        return self.node("Concat", *names, axis=1), sum(counts)

    def side(self, name, axis):
        return self.node("Gather", self.node("Shape", name), self.integers(axis), axis=0)

    def weight(self, *shape, fan_in):
        values = self.random.normal(0, (2 / fan_in) ** 0.5, shape).astype(np.float32)
        return self.builder.weight(self.name(), Weight.of(values))

    def integers(self, values):
        return self.builder.constant(self.name(), values, np.int64)

    def node(self, op, *inputs, **attributes):
        return self.builder.node(op, inputs, self.name(), **attributes)

    def name(self):
        self.count += 1
        return str(self.count)
