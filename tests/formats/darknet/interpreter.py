"""A second darknet, in plain numpy: index arithmetic on dictionaries, with no ONNX and no cfg."""

import struct

import numpy as np


def logistic(x):
    return 0.5 + 0.5 * np.tanh(x / 2)


def share(parts):
    return parts / (parts.sum(axis=0) + 1e-4)


ACTIVATIONS = {
    "linear": lambda x: x,
    "leaky": lambda x: np.where(x > 0, x, 0.1 * x),
    "revleaky": lambda x: np.where(x > 0, x, 0.1 * x),
    "relie": lambda x: np.where(x > 0, x, 0.01 * x),
    "relu": lambda x: x * (x > 0),
    "relu6": lambda x: x.clip(0, 6),
    "ramp": lambda x: x * (x > 0) + 0.1 * x,
    "logistic": logistic,
    "loggy": lambda x: 2 * logistic(x) - 1,
    "tanh": np.tanh,
    "hardtan": lambda x: x.clip(-1, 1),
    "elu": lambda x: np.where(x >= 0, x, np.expm1(x)),
    "selu": lambda x: 1.0507 * np.where(x >= 0, x, 1.6732 * np.expm1(x)),
    "gelu": lambda x: 0.5 * x * (1 + np.tanh(0.797885 * x + 0.035677 * x**3)),
    "swish": lambda x: x * logistic(x),
    "mish": lambda x: x * np.tanh(np.logaddexp(0, x)),
    "hard_mish": lambda x: np.select([x > 0, x > -2], [x, x * x / 2 + x], 0),
    "plse": lambda x: np.select([x < -4, x > 4], [(x + 4) / 100, (x - 4) / 100 + 1], x / 8 + 0.5),
    "lhtan": lambda x: np.select([x < 0, x > 1], [x / 1000, (x - 1) / 1000 + 1], x),
    "stair": lambda x: np.floor(x / 2) + (np.floor(x) % 2) * (x - np.floor(x)),
    "normalize_channels": lambda x: share(x * (x > 0)),
    "normalize_channels_softmax": lambda x: share(np.exp(x)),
    "normalize_channels_softmax_maxval": lambda x: share(np.exp(x - x.max(axis=0))),
}


class Interpreter:
    """Runs each layer as it is added, inventing its weights, and writes the cfg for it all."""

    def __init__(self, picture, random):
        channels, height, width = picture.shape
        self.picture, self.random = picture, random
        self.sections = [("net", {"width": width, "height": height, "channels": channels})]
        self.outputs, self.stored, self.rows = [], [], []

    @property
    def last(self):
        return self.outputs[-1] if self.outputs else self.picture

    def add(self, kind, **keys):
        self.sections.append((kind, keys))
        usual = "logistic" if kind == "convolutional" else "linear"
        activation = ACTIVATIONS[keys.get("activation", usual)]
        self.outputs.append(activation(getattr(self, kind)(self.last, keys)))

    def write(self, folder):
        lines = []
        for kind, keys in self.sections:
            lines += [
                f"[{kind}]",
                *(f"{k}={','.join(map(str, np.ravel(v)))}" for k, v in keys.items()),
            ]
        (folder / "net.cfg").write_text("\n".join(lines) + "\n")
        values = np.concatenate([part.ravel() for part in self.stored]).astype("<f4")
        (folder / "net.weights").write_bytes(struct.pack("<3iq", 0, 2, 0, 0) + values.tobytes())
        return folder / "net.cfg"

    def invent(self, low, high, *shape):
        self.stored.append(self.random.uniform(low, high, shape).astype(np.float32))
        return self.stored[-1].astype(np.float64)

    def convolutional(self, x, keys):
        filters, size, groups = keys["filters"], keys.get("size", 1), keys.get("groups", 1)
        dilation = keys.get("dilation", 1) if size > 1 else 1
        pad = (size // 2 if keys.get("pad") else keys.get("padding", 0)) * dilation
        bias = self.invent(-0.5, 0.5, filters, 1, 1)
        scale, mean, variance = 1, 0, 1 - 1e-5
        if keys.get("batch_normalize"):
            scale, mean, variance = (self.invent(0.5, 1.5, filters, 1, 1) for _ in range(3))
        depth = len(x) // groups
        bound = 2 / np.sqrt(depth * size * size) / max(1, np.abs(x).max() / 4)
        kernel = self.invent(-bound, bound, filters, depth, size, size)
        windows = self.windows(np.pad(x, [(0, 0), (pad, pad), (pad, pad)]), size, dilation, keys)
        out = [
            np.einsum("chwij,cij->hw", windows[f * groups // filters * depth :][:depth], kernel[f])
            for f in range(filters)
        ]
        return scale * (np.array(out) - mean) / np.sqrt(variance + 1e-5) + bias

    def windows(self, padded, size, dilation, keys):
        down, across = (keys.get(f"stride_{axis}", keys.get("stride", 1)) for axis in "yx")
        span = (size - 1) * dilation + 1
        view = np.lib.stride_tricks.sliding_window_view(padded, (span, span), (1, 2))
        return view[:, ::down, ::across, ::dilation, ::dilation]

    def maxpool(self, x, keys):
        size = keys.get("size", keys.get("stride", 1))
        total = keys.get("padding", size - 1)
        sides = (total // 2, total - total // 2)
        padded = np.pad(x, [(0, 0), sides, sides], constant_values=-np.inf)
        return self.windows(padded, size, 1, keys).max(axis=(3, 4))

    def avgpool(self, x, keys):
        return x.mean(axis=(1, 2), keepdims=True)

    def dropout(self, x, keys):
        return x

    def route(self, x, keys):
        groups, chosen = keys.get("groups", 1), keys.get("group_id", 0)
        return np.concatenate([np.split(self.outputs[n], groups)[chosen] for n in keys["layers"]])

    def shortcut(self, x, keys):
        total = x.flatten()
        for index in keys["from"]:
            addend = self.outputs[index].ravel()[: total.size]
            total[: addend.size] += addend
        return total.reshape(x.shape)

    def sam(self, x, keys):
        return x * self.outputs[keys["from"]]

    scale_channels = sam

    def upsample(self, x, keys):
        stride = keys.get("stride", 2)
        return x.repeat(stride, 1).repeat(stride, 2) * keys.get("scale", 1)

    def reorg(self, x, keys, walked=None):
        step, (channels, height, width) = keys["stride"], x.shape
        depth, rows, columns = walked or x.shape
        k, j, i = np.indices((depth, rows, columns))
        offset, plane = np.divmod(k, depth // step**2)
        row, column = j * step + offset // step, i * step + offset % step
        source = column + columns * step * (row + rows * step * plane)
        return x.ravel()[source].reshape(channels * step**2, height // step, width // step)

    def reorg3d(self, x, keys):
        step, (channels, height, width) = keys["stride"], x.shape
        return self.reorg(x, keys, (channels * step**2, height // step, width // step))

    def yolo(self, x, keys):
        _, height, width = x.shape
        mask = keys.get("mask", range(keys["num"]))
        is_new, s = keys.get("new_coords"), keys.get("scale_x_y", 1)
        f = (lambda v: v) if is_new else logistic
        for number, row, column in np.ndindex(len(mask), height, width):
            cell = x.reshape(len(mask), -1, height, width)[number, :, row, column]
            growth = 4 * cell[2:4] ** 2 if is_new else np.exp(cell[2:4])
            size = growth * keys["anchors"][mask[number]] / self.picture.shape[:0:-1]
            centre = (np.array([column, row]) + s * f(cell[:2]) - (s - 1) / 2) / (width, height)
            best = cell[5:].argmax()
            self.rows.append([*(centre - size / 2), *size, f(cell[4]), best, f(cell[5 + best])])
        return x


def random_network(seed):
    """A valid network that draws on every layer and option."""
    random = np.random.default_rng(seed)

    def pick(*choices):
        return choices[random.integers(len(choices))]

    net = Interpreter(random.random((pick(1, 3, 4), pick(16, 24), pick(16, 32))), random)
    net.add("convolutional", filters=8, size=3, pad=1, activation="leaky")
    for _ in range(pick(1, 2, 3)):
        for _ in range(random.integers(2, 8)):
            _add_random_layer(net, pick)
        classes, total, is_new = pick(1, 2, 7), pick(1, 3, 8), pick(0, 1)
        mask = pick(None, list(random.permutation(total)[:3]))
        filters = len(mask or range(total)) * (5 + classes)
        net.add("convolutional", filters=filters, activation="logistic" if is_new else "linear")
        net.add(
            "yolo",
            **({"mask": mask} if mask else {}),
            anchors=random.integers(2, 20, (total, 2)),
            classes=classes,
            num=total,
            new_coords=is_new,
            scale_x_y=pick(1, 1.05, 2),
        )
        net.add("route", layers=[-3])
    return net


def _add_random_layer(net, pick):
    channels, height, width = net.last.shape
    heads = {n for n, (kind, _) in enumerate(net.sections[1:]) if kind == "yolo"}
    alike = [
        n for n, x in enumerate(net.outputs) if x.shape[1:] == (height, width) and n not in heads
    ]
    is_large, is_even = min(height, width) >= 6, not height % 2 and not width % 2
    strides = pick({}, {"stride": 2}, {"stride_x": 2}, {"stride_y": 2}) if is_large else {}
    kind = pick(*["convolutional"] * 3, "maxpool", "route", "shortcut", "gate", "upsample", "reorg")
    if kind == "convolutional":
        window = pick({}, {"size": 3, "pad": 1, "dilation": pick(1, 2)}, {"size": 2, "padding": 1})
        net.add(
            kind,
            **window,
            **strides,
            **pick({}, *({"activation": name} for name in ACTIVATIONS)),
            filters=pick(4, 8, 12),
            groups=pick(1, 2, 4) if channels % 4 == 0 else 1,
            batch_normalize=pick(0, 1),
        )
    elif kind == "maxpool":
        net.add(kind, **strides, **pick({}, {"size": 2}, {"size": 5}, {"size": 3, "padding": 3}))
    elif kind == "route":
        sources = [pick(*alike) for _ in range(pick(1, 2, 3))]
        groups = 2 if all(len(net.outputs[n]) % 2 == 0 for n in sources) else 1
        net.add(kind, layers=sources, **pick({}, {"groups": groups, "group_id": groups - 1}))
    elif kind == "shortcut":
        sources = [pick(*alike) - len(net.outputs) for _ in range(pick(1, 2, 3))]
        net.add(
            kind, **{"from": sources}, **pick({}, {"activation": "leaky"}, {"activation": "mish"})
        )
    elif kind == "gate":
        gate = pick("sam", "by channel", "by place")
        net.add("avgpool" if gate == "by channel" else "dropout")
        net.add("convolutional", filters=1 if gate == "by place" else channels)
        keys = {"from": -3} | ({"scale_wh": 1} if gate == "by place" else {})
        net.add("sam" if gate == "sam" else "scale_channels", **keys)
    elif kind == "upsample" and max(height, width) <= 16:
        net.add(kind, **pick({}, {"stride": 3, "scale": 0.5}))
    elif kind == "reorg" and is_even and channels % 4 == 0 and channels <= 16:
        net.add(pick("reorg", "reorg3d"), stride=2)
