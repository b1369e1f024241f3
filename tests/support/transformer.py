"""A vision transformer with random weights and dynamic axes, as PyTorch exports one."""

import numpy as np

from tests.support.onnx_models import write_onnx

_HEADS = 4


def write_transformer(path, blocks=2, width=32, opset=18):
    """Each block has 12 x width x width weights. The input is N x 3 x H x W, in patches of 16."""
    weights = {
        "patch": (width, 3, 16, 16),
        "flat": [0, width, -1],
        "first": [0],
        "zero": np.int64(0),
        "one": np.int64(1),
        "two": np.int64(2),
        "heads": np.int64(_HEADS),
    }
    nodes = """
        patches = Conv<strides=[16,16]>(images, patch)
        rows = Reshape(patches, flat)
        x0 = Transpose<perm=[0,2,1]>(rows)
    """
    for n in range(blocks):
        nodes += _block(f"x{n}", f"x{n + 1}", f"b{n}_")
        weights |= {f"b{n}_w{name}": (width, width) for name in "qkvo"}
        weights |= {f"b{n}_up": (width, 4 * width), f"b{n}_down": (4 * width, width)}
        weights |= {f"b{n}_gain": (width,), f"b{n}_bias": (width,)}
    signature = f"(float[N,3,H,W] images) => (float[N,T,{width}] x{blocks})"
    return write_onnx(path, f"{signature} {{ {nodes} }}", opset, **weights)


def _block(source, result, b):
    def shape(name, *sides):
        parts = " ".join(f"{name}{i} = Unsqueeze({side}, first)" for i, side in enumerate(sides))
        return (
            f"{parts} {name} = Concat<axis=0>({','.join(name + str(i) for i in range(len(sides)))})"
        )

    sides = " ".join(
        f"{b}shape_{side} = Shape({b}norm) {b}{side} = Gather({b}shape_{side}, {axis})"
        for side, axis in (("n", "zero"), ("t", "one"), ("c", "two"))
    )
    projections = " ".join(
        f"""{b}{p}_all = MatMul({b}norm, {b}w{p})
        {shape(f"{b}{p}_shape", f"{b}n", f"{b}t", "heads", f"{b}depth")}
        {b}{p}_heads = Reshape({b}{p}_all, {b}{p}_shape)
        {b}{p} = Transpose<perm={order}>({b}{p}_heads)"""
        for p, order in (("q", [0, 2, 1, 3]), ("k", [0, 2, 3, 1]), ("v", [0, 2, 1, 3]))
    )
    return f"""
        {b}norm = LayerNormalization({source}, {b}gain, {b}bias)
        {sides}
        {b}depth = Div({b}c, heads)
        {projections}
        {b}real_depth = Cast<to=1>({b}depth)
        {b}root = Sqrt({b}real_depth)
        {b}products = MatMul({b}q, {b}k)
        {b}logits = Div({b}products, {b}root)
        {b}shares = Softmax({b}logits)
        {b}mixed = MatMul({b}shares, {b}v)
        {b}moved = Transpose<perm=[0,2,1,3]>({b}mixed)
        {shape(f"{b}whole", f"{b}n", f"{b}t", f"{b}c")}
        {b}joined = Reshape({b}moved, {b}whole)
        {b}attended = MatMul({b}joined, {b}wo)
        {b}sum = Add({source}, {b}attended)
        {b}again = LayerNormalization({b}sum, {b}gain, {b}bias)
        {b}wide = MatMul({b}again, {b}up)
        {b}active = Relu({b}wide)
        {b}narrow = MatMul({b}active, {b}down)
        {result} = Add({b}sum, {b}narrow)
    """
