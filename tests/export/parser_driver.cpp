// Calls a function of the library as nvinfer does.
// Arguments: LIBRARY FUNCTION WIDTH HEIGHT THRESHOLD,... and for each layer NAME TYPE DIMENSION,...
// A parser reads the layers' bytes from stdin, and each object is printed on a line.
// NvDsInferInitializeInputLayers fills the layers for a batch of 2, and they go to stdout.

#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "nvdsinfer_custom_impl.h"

std::vector<float> numbers(char* text) {
    std::vector<float> found;
    for (char* item = std::strtok(text, ","); item; item = std::strtok(nullptr, ",")) {
        found.push_back(std::atof(item));
    }
    return found;
}

template <typename Object>
void printBox(const Object& o) {
    std::printf("%u %f %f %f %f %f", o.classId, o.detectionConfidence, o.left, o.top,
                o.left + o.width, o.top + o.height);
}

int main(int argc, char** argv) {
    void* library = dlopen(argv[1], RTLD_LAZY);
    void* function = library ? dlsym(library, argv[2]) : nullptr;
    if (!function) {
        std::fputs(dlerror(), stderr);
        return 2;
    }
    NvDsInferNetworkInfo network{};
    network.width = std::atoi(argv[3]);
    network.height = std::atoi(argv[4]);
    NvDsInferParseDetectionParams params{};
    params.perClassPreclusterThreshold = numbers(argv[5]);
    params.numClassesConfigured = params.perClassPreclusterThreshold.size();

    const bool fills = std::strstr(argv[2], "InputLayers");
    const unsigned batch = fills ? 2 : 1;
    std::vector<NvDsInferLayerInfo> layers;
    std::vector<std::vector<char>> buffers;
    for (int i = 6; i < argc; i += 3) {
        NvDsInferLayerInfo layer{};
        const int type = std::atoi(argv[i + 1]);
        layer.layerName = argv[i];
        layer.dataType = static_cast<NvDsInferDataType>(type);
        NvDsInferDims& dims = layer.inferDims;
        dims.numElements = 1;
        for (float n : numbers(argv[i + 2])) dims.numElements *= dims.d[dims.numDims++] = n;
        const unsigned itemSizes[] = {4, 2, 1, 4, 8};
        buffers.emplace_back(batch * dims.numElements * itemSizes[type]);
        layer.buffer = buffers.back().data();
        if (!fills && !std::fread(layer.buffer, buffers.back().size(), 1, stdin)) return 2;
        layers.push_back(layer);
    }

    if (fills) {
        const auto fill = reinterpret_cast<decltype(&NvDsInferInitializeInputLayers)>(function);
        if (!fill(layers, network, batch)) return 1;
        for (const auto& bytes : buffers) std::fwrite(bytes.data(), bytes.size(), 1, stdout);
    } else if (std::strstr(argv[2], "segment")) {
        std::vector<NvDsInferInstanceMaskInfo> objects;
        const auto parse = reinterpret_cast<NvDsInferInstanceMaskParseCustomFunc>(function);
        if (!parse(layers, network, params, objects)) return 1;
        for (const auto& o : objects) {
            printBox(o);
            std::printf(" %u %u", o.mask_height, o.mask_width);
            for (unsigned i = 0; i < o.mask_size / sizeof(float); ++i) {
                std::printf(" %f", o.mask[i]);
            }
            std::puts("");
            delete[] o.mask;
        }
    } else {
        std::vector<NvDsInferObjectDetectionInfo> objects;
        const auto parse = reinterpret_cast<NvDsInferParseCustomFunc>(function);
        if (!parse(layers, network, params, objects)) return 1;
        for (const auto& o : objects) {
            printBox(o);
            std::puts("");
        }
    }
}
