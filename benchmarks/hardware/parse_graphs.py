"""Give each ONNX file in a folder to the real parser, and write what it said to verdicts.json.

    python3 parse_graphs.py FOLDER

This runs beside TensorRT, on Python 3.6 or later, and needs no other file of the project.
`parser_agreement.py` writes the folder and reads the result.
"""

import importlib
import importlib.util
import json
import multiprocessing
import sys
from pathlib import Path

SECONDS_PER_ANSWER = 60


def answer(connection):
    """In a process of its own, because some graphs crash the parser."""
    name = "tensorrt" if importlib.util.find_spec("tensorrt") else "tensorrt_rtx"
    trt = importlib.import_module(name)
    logger = trt.Logger(trt.Logger.INTERNAL_ERROR)
    trt.init_libnvinfer_plugins(logger, "")
    builder = trt.Builder(logger)
    explicit_batch = getattr(trt.NetworkDefinitionCreationFlag, "EXPLICIT_BATCH", None)
    flags = 0 if explicit_batch is None else 1 << int(explicit_batch)
    for path in iter(connection.recv, None):
        network = builder.create_network(flags)
        parser = trt.OnnxParser(network, logger)
        if path.suffix == ".txt":
            connection.send(describe(trt, parser, path.read_text().split()))
        elif parser.parse(path.read_bytes()):
            connection.send("read")
        else:
            reason = parser.get_error(0).desc() if parser.num_errors else ""
            connection.send("refused: " + " ".join(reason.split())[:400])
        del parser, network


def describe(trt, parser, operators):
    registry = trt.get_plugin_registry()
    creators = getattr(registry, "all_creators", None) or registry.plugin_creator_list
    return {
        "version": trt.__version__,
        "operators": [op for op in operators if parser.supports_operator(op)],
        "plugins": sorted({creator.name for creator in creators}),
    }


def ask(paths):
    """The answer for each file, with a new process after each crash."""
    answers, process = {}, None
    for path in paths:
        if process is None:
            ours, theirs = multiprocessing.Pipe()
            process = multiprocessing.Process(target=answer, args=(theirs,))
            process.start()
            theirs.close()
        try:
            ours.send(path)
            if not ours.poll(SECONDS_PER_ANSWER):
                raise EOFError
            answers[path] = ours.recv()
        except (EOFError, OSError):
            answers[path] = "refused: the parser crashed or hung"
            process.terminate()
            process = None
    if process is not None:
        process.terminate()
    return answers


def main(folder):
    paths, operators = sorted(folder.rglob("*.onnx")), folder / "operators.txt"
    report = ask([operators])[operators]
    if not isinstance(report, dict):
        sys.exit("TensorRT did not start.")
    answers = ask(paths)
    report["verdicts"] = {str(path.relative_to(folder)): answers[path] for path in paths}
    (folder / "verdicts.json").write_text(json.dumps(report, indent=1))
    print("TensorRT {} was given {} graphs.".format(report["version"], len(paths)))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
