"""The sources of the library that nvinfer loads: parser/, a Makefile, and the model's header."""

from pathlib import Path

from orchestrator.export.engine import ExportedEngine
from orchestrator.export.literals import quoted
from orchestrator.heads.detections import NMS_THRESHOLD

PARSER_LIBRARY = "libparser.so"
DATA_TYPES = ("float32", "int32", "int64")
"""Those that it can read from an output, and write to an input."""
MAX_DETECTIONS = 300

_SOURCES = Path(__file__).with_name("parser")
_MODEL_HEADER = """\
// What the parser knows of this model.
#pragma once

#include <cstddef>
#include <map>
#include <string>
#include <vector>

// The outputs that it reads, in its layout's order.
const std::vector<const char*> kOutputs = {{{outputs}}};

// The inputs beside the image. Their values are repeated to fill them.
const std::map<std::string, std::vector<double>> kConstants = {{{constants}}};

// For a segmenter. nvinfer does not free the masks that it drops, so keep `topk` at least as high.
constexpr std::size_t kMaxMasks = {limit};
constexpr float kMaskNmsThreshold = {iou};
"""


def parser_files(engine: ExportedEngine) -> dict[str, str]:
    constants = (
        f"{{{quoted(name)}, {{{', '.join(map(repr, values))}}}}}"
        for name, values in engine.constants.items()
    )
    header = _MODEL_HEADER.format(
        outputs=", ".join(quoted(tensor.name) for tensor in engine.results),
        constants=", ".join(constants),
        limit=MAX_DETECTIONS,
        iou=NMS_THRESHOLD,
    )
    plugins = " ".join(plugin.file for plugin in engine.manifest.plugins)
    settings = f"LIBRARY := {PARSER_LIBRARY}\nPLUGINS := {plugins}".rstrip()
    sources = [_SOURCES / "parser.cpp", *sorted(_SOURCES.glob("*.h"))]
    return {path.name: path.read_text() for path in sources} | {
        "model.h": header,
        "Makefile": f"{settings}\n\n{(_SOURCES / 'rules.mk').read_text()}",
    }
