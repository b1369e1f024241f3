// The functions that DeepStream's nvinfer calls: a parser for each layout of a model's outputs, and
// one that fills the inputs beside the image. model.h has all that is particular to one model.
// nvinfer calls a parser for each image, and then maps the boxes onto the frame.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <vector>

#include "layouts.h"
#include "masks.h"

namespace {

using Objects = std::vector<NvDsInferObjectDetectionInfo>;
using MaskedObjects = std::vector<NvDsInferInstanceMaskInfo>;

bool refuse() {
    std::fputs("The engine's outputs do not fit this parser.\n", stderr);
    return false;
}

// Appends a candidate, clipped to the network's input, unless nothing is left of it.
template <typename Object>
bool append(const Candidate& each, const NvDsInferNetworkInfo& network, std::vector<Object>& to) {
    Object object{};
    object.classId = each.classId;
    object.detectionConfidence = each.score;
    object.left = std::max(each.box.left, 0.0f);
    object.top = std::max(each.box.top, 0.0f);
    object.width = std::min<float>(each.box.right, network.width) - object.left;
    object.height = std::min<float>(each.box.bottom, network.height) - object.top;
    if (!(object.width > 0 && object.height > 0)) return false;  // A NaN fails it too.
    to.push_back(object);
    return true;
}

bool parseMasks(bool (&read)(const Table&, Collector&), const Table& table, const Output& planes,
                bool suppress, Collector found, MaskedObjects& objects) {
    const Prototypes prototypes(planes, found.network);
    if (!prototypes.count() || !read(table.withoutLast(prototypes.count()), found)) return refuse();
    for (const Candidate& each : keepBest(found.candidates, suppress)) {
        if (append(each, found.network, objects)) {
            prototypes.addMask(objects.back(), table, each.row);
        }
    }
    return true;
}

template <typename Number>
void repeat(const std::vector<double>& values, void* buffer, std::size_t count) {
    for (std::size_t i = 0; i < count; ++i) {
        static_cast<Number*>(buffer)[i] = static_cast<Number>(values[i % values.size()]);
    }
}

bool fill(const NvDsInferLayerInfo& input, std::size_t batch) {
    const auto constant = kConstants.find(input.layerName);
    if (constant == kConstants.end()) return false;
    const std::size_t count = batch * input.inferDims.numElements;
    switch (static_cast<int>(input.dataType)) {
        case FLOAT: repeat<float>(constant->second, input.buffer, count); return true;
        case INT32: repeat<std::int32_t>(constant->second, input.buffer, count); return true;
        case kInt64: repeat<std::int64_t>(constant->second, input.buffer, count); return true;
        default: return false;
    }
}

}  // namespace

// The arguments after `read` are its tables, made from the outputs `first`, `second` and `third`.
#define BOX_PARSER(name, read, ...)                                                       \
    extern "C" bool name(const Layers& layers, const NvDsInferNetworkInfo& network,       \
                         const NvDsInferParseDetectionParams& params, Objects& objects) { \
        const Output first(layers, 0), second(layers, 1), third(layers, 2);               \
        Collector found{network, params};                                                 \
        if (!read(__VA_ARGS__, found)) return refuse();                                   \
        for (const Candidate& each : found.candidates) append(each, network, objects);    \
        return true;                                                                      \
    }                                                                                     \
    static_assert(sizeof(static_cast<NvDsInferParseCustomFunc>(name)), "nvinfer's signature")

#define MASK_PARSER(name, read, table, suppress)                                                \
    extern "C" bool name(const Layers& layers, const NvDsInferNetworkInfo& network,             \
                         const NvDsInferParseDetectionParams& params, MaskedObjects& objects) { \
        const Output first(layers, 0), second(layers, 1);                                       \
        return parseMasks(read, table, second, suppress, {network, params}, objects);           \
    }                                                                                           \
    static_assert(sizeof(static_cast<NvDsInferInstanceMaskParseCustomFunc>(name)),              \
                  "nvinfer's signature")

BOX_PARSER(parse_darknet, readDarknet, first.rowsOf(7));
BOX_PARSER(parse_ssd, readSsd, first.rowsOf(7));
BOX_PARSER(parse_yolov5, readYolov5, first.table());
BOX_PARSER(parse_yolox, readYolox, first.table());
BOX_PARSER(parse_yolov8, readYolov8, first.table().transposed());
BOX_PARSER(parse_end_to_end, readEndToEnd, first.table());
BOX_PARSER(parse_rtdetr, readRtDetr, first.table());
BOX_PARSER(parse_rtdetr_scores, readRtDetrScores, first.table());
BOX_PARSER(parse_detr, readDetr, first.table(), second.table());
BOX_PARSER(parse_detr_sigmoid, readDetrSigmoid, first.table(), second.table());
BOX_PARSER(parse_detr_decoded, readDetrDecoded, first.table(), second.rowsOf(1), third.rowsOf(1));
MASK_PARSER(parse_segment, readYolov8, first.table().transposed(), /*suppress=*/true);
MASK_PARSER(parse_end_to_end_segment, readEndToEnd, first.table(), /*suppress=*/false);

// nvinfer calls this once, with room in each input for a whole batch.
extern "C" bool NvDsInferInitializeInputLayers(const Layers& inputs, const NvDsInferNetworkInfo&,
                                               unsigned maxBatchSize) {
    for (const NvDsInferLayerInfo& input : inputs) {
        if (!fill(input, maxBatchSize)) {
            std::fprintf(stderr, "This parser cannot fill the input %s.\n", input.layerName);
            return false;
        }
    }
    return true;
}
