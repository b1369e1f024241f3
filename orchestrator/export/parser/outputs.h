// The engine's outputs for one image, as tables of floats.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <vector>

#include "model.h"
#include "nvdsinfer_custom_impl.h"

using Layers = std::vector<NvDsInferLayerInfo>;

// The value of INT64, which the headers of DeepStream 5 and 6 do not have.
constexpr int kInt64 = 4;

// A view with a row for each box.
struct Table {
    const float* values;
    std::size_t rows, fields, rowStride, fieldStride;

    float at(std::size_t row, std::size_t field) const {
        return values[row * rowStride + field * fieldStride];
    }

    // The field, from `first` on, that has the row's highest value.
    std::size_t best(std::size_t row, std::size_t first) const {
        std::size_t best = first;
        for (std::size_t field = first + 1; field < fields; ++field) {
            if (at(row, field) > at(row, best)) best = field;
        }
        return best;
    }

    Table transposed() const { return {values, fields, rows, fieldStride, rowStride}; }

    Table withoutLast(std::size_t count) const {
        return {values, rows, fields > count ? fields - count : 0, rowStride, fieldStride};
    }
};

// An output that is missing, or has another type or shape, gives a table with no fields.
class Output {
public:
    // The one that model.h lists at `index`. TensorRT may reorder outputs, so it is found by name.
    Output(const Layers& layers, std::size_t index) {
        if (index >= kOutputs.size()) return;
        for (const NvDsInferLayerInfo& layer : layers) {
            if (layer.buffer && !std::strcmp(layer.layerName, kOutputs[index])) read(layer);
        }
    }
    Output(const Output&) = delete;

    const NvDsInferDims& dims() const { return dims_; }

    Table table() const { return dims_.numDims == 2 ? rowsOf(dims_.d[1]) : Table{}; }

    // Its values in order, whatever its shape.
    Table rowsOf(std::size_t fields) const {
        if (!values_ || !fields || dims_.numElements % fields) return {};
        return {values_, dims_.numElements / fields, fields, fields, 1};
    }

private:
    void read(const NvDsInferLayerInfo& layer) {
        dims_ = layer.inferDims;
        switch (static_cast<int>(layer.dataType)) {
            case FLOAT: values_ = static_cast<const float*>(layer.buffer); break;
            case INT32: convert(static_cast<const std::int32_t*>(layer.buffer)); break;
            case kInt64: convert(static_cast<const std::int64_t*>(layer.buffer)); break;
        }
    }

    template <typename Integer>
    void convert(const Integer* values) {
        converted_.assign(values, values + dims_.numElements);
        values_ = converted_.data();
    }

    NvDsInferDims dims_{};
    const float* values_ = nullptr;
    std::vector<float> converted_;
};
