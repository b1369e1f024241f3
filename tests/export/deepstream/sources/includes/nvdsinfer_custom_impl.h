// A stand-in for DeepStream's header, with only the names that the parser uses.
#pragma once

#include <vector>

enum NvDsInferDataType : int { FLOAT, HALF, INT8, INT32 };  // As in DeepStream 5 and 6.

struct NvDsInferDims {
    unsigned numDims, d[8], numElements;
};

struct NvDsInferLayerInfo {
    NvDsInferDataType dataType;
    NvDsInferDims inferDims;
    const char* layerName;
    void* buffer;
};

struct NvDsInferNetworkInfo {
    unsigned width, height;
};

struct NvDsInferParseDetectionParams {
    unsigned numClassesConfigured;
    std::vector<float> perClassPreclusterThreshold;
};

struct NvDsInferObjectDetectionInfo {
    unsigned classId;
    float left, top, width, height, detectionConfidence;
};

struct NvDsInferInstanceMaskInfo {
    unsigned classId;
    float left, top, width, height, detectionConfidence;
    float* mask;
    unsigned mask_width, mask_height, mask_size;
};

extern "C" bool NvDsInferInitializeInputLayers(const std::vector<NvDsInferLayerInfo>&,
                                               const NvDsInferNetworkInfo&, unsigned);

using NvDsInferInstanceMaskParseCustomFunc = bool (*)(const std::vector<NvDsInferLayerInfo>&,
                                                      const NvDsInferNetworkInfo&,
                                                      const NvDsInferParseDetectionParams&,
                                                      std::vector<NvDsInferInstanceMaskInfo>&);

using NvDsInferParseCustomFunc = bool (*)(const std::vector<NvDsInferLayerInfo>&,
                                          const NvDsInferNetworkInfo&,
                                          const NvDsInferParseDetectionParams&,
                                          std::vector<NvDsInferObjectDetectionInfo>&);
