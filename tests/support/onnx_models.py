"""Small ONNX models, written in ONNX's own text form."""

import numpy as np
import onnx
from onnx import numpy_helper, parser


def write_onnx(path, text, opset=13, **weights):
    """`text` is a graph; each keyword is an initializer, or the shape of a random one."""
    random = np.random.default_rng(0)
    model = parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}]> model {text}')
    for name, value in weights.items():
        if isinstance(value, tuple):
            value = random.normal(0, np.prod(value[1:]) ** -0.5, value).astype(np.float32)
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path)
    return path


def edit_onnx(path, change):
    """Call `change` on the file's model, and save it. External data is left as it is."""
    model = onnx.load(path, load_external_data=False)
    change(model)
    onnx.save(model, path)


def stamp(path, date):
    """Give the file an export date, as Ultralytics does."""
    edit_onnx(path, lambda model: onnx.helper.set_model_props(model, {"date": date}))


def write_classifier(path, shape="N,3,H,W"):
    return write_onnx(
        path,
        f"""(float[{shape}] x) => (float[{shape.split(",")[0]},10] y) {{
            features = Conv<pads=[1,1,1,1]>(x, kernel)
            active = Relu(features)
            pooled = GlobalAveragePool(active)
            flat = Flatten(pooled)
            y = Gemm<transB=1>(flat, matrix, bias)
        }}""",
        kernel=(32, 3, 3, 3),
        matrix=(10, 32),
        bias=(10,),
    )


def write_yolov8(path, opset=17):
    """The operators of a YOLOv8 export: SiLU, a split, an upsample, and the DFL decode."""
    return write_onnx(
        path,
        """(float[1,3,32,32] images) => (float[1,7,64] output0) {
            stem = Conv<strides=[8,8]>(images, stem_kernel)
            gate = Sigmoid(stem)
            silu = Mul(stem, gate)
            left, right = Split<axis=1>(silu, halves)
            sum = Add(left, right)
            pooled = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1], ceil_mode=0>(sum)
            twice = Constant<value=float[4]{1,1,2,2}>()
            up = Resize<coordinate_transformation_mode="asymmetric", nearest_mode="floor">(
                pooled, , twice)
            head = Conv(up, head_kernel, head_bias)
            table = Reshape<allowzero=0>(head, table_shape)
            bins, logits = Split<axis=1>(table, fields)
            sides = Reshape<allowzero=0>(bins, sides_shape)
            moved = Transpose<perm=[0,2,1,3]>(sides)
            shares = Softmax<axis=1>(moved)
            expected = Conv(shares, steps)
            distances = Reshape<allowzero=0>(expected, boxes_shape)
            boxes = Mul(distances, stride)
            scores = Sigmoid(logits)
            output0 = Concat<axis=1>(boxes, scores)
        }""",
        opset,
        stem_kernel=(32, 3, 8, 8),
        halves=[16, 16],
        head_kernel=(67, 16, 1, 1),
        head_bias=(67,),
        table_shape=[1, 67, -1],
        fields=[64, 3],
        sides_shape=[1, 4, 16, 64],
        steps=np.arange(16, dtype=np.float32).reshape(1, 16, 1, 1),
        boxes_shape=[1, 4, 64],
        stride=np.float32(2),
    )


def append_best_rows(source, path, count):
    """An end-to-end detector: a converted YOLO of batch 1 that gives only its best rows."""
    model = onnx.load(source)
    tail = parser.parse_graph(
        f"""tail (float[] detections) => (float[1,{count},7] best)
            <int64[2] by_row = {{-1, 7}}, int64[1] count = {{{count}}},
             int64[3] whole = {{1, -1, 7}}, int64 fourth = {{4}}, int64 sixth = {{6}}> {{
            rows = Reshape(detections, by_row)
            objectness = Gather<axis=1>(rows, fourth)
            probability = Gather<axis=1>(rows, sixth)
            scores = Mul(objectness, probability)
            highest, positions = TopK(scores, count)
            chosen = Gather(rows, positions)
            best = Reshape(chosen, whole)
        }}"""
    )
    model.graph.node.extend(tail.node)
    model.graph.initializer.extend(tail.initializer)
    model.graph.output[0].CopyFrom(tail.output[0])
    onnx.save(model, path)
    return path
