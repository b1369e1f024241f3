// What a segmenter needs beyond its boxes: NMS, which nvinfer does not do for it, and the masks.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <vector>

#include "layouts.h"

inline float area(const Box& box) { return (box.right - box.left) * (box.bottom - box.top); }

inline float iou(const Box& a, const Box& b) {
    const float width = std::min(a.right, b.right) - std::max(a.left, b.left);
    const float height = std::min(a.bottom, b.bottom) - std::max(a.top, b.top);
    const float shared = std::max(width, 0.0f) * std::max(height, 0.0f);
    return shared > 0 ? shared / (area(a) + area(b) - shared) : 0;
}

// The best candidates, up to kMaxMasks. With `suppress`, after NMS within each class.
inline std::vector<Candidate> keepBest(std::vector<Candidate> candidates, bool suppress) {
    std::stable_sort(candidates.begin(), candidates.end(),
                     [](const Candidate& a, const Candidate& b) { return a.score > b.score; });
    std::vector<Candidate> kept;
    for (const Candidate& each : candidates) {
        if (kept.size() == kMaxMasks) break;
        const auto covers = [&](const Candidate& better) {
            return better.classId == each.classId && iou(better.box, each.box) > kMaskNmsThreshold;
        };
        if (!suppress || std::none_of(kept.begin(), kept.end(), covers)) kept.push_back(each);
    }
    return kept;
}

// One of a mask's pixels along one axis, between two of the prototypes'.
struct Sample {
    std::size_t before, after;
    float share;

    float mix(float first, float second) const { return first + (second - first) * share; }
};

// A sample for each pixel of a box's side. The input's `pixels` span the prototypes' `size`.
inline std::vector<Sample> samplesAlong(float start, float length, float pixels, std::size_t size) {
    const float count = std::ceil(length), last = size - 1;
    std::vector<Sample> samples;
    for (float centre = 0.5f; centre < count; ++centre) {
        const float scaled = (start + centre * length / count) * size / pixels;
        const float place = std::min(std::max(scaled - 0.5f, 0.0f), last);
        const auto before = static_cast<std::size_t>(place);
        samples.push_back({before, std::min(before + 1, size - 1), place - before});
    }
    return samples;
}

// The planes that span the network's input. A mask's logits are a weighted sum of them.
class Prototypes {
public:
    Prototypes(const Output& output, const NvDsInferNetworkInfo& network) : network_(network) {
        if (output.dims().numDims != 3) return;
        height_ = output.dims().d[1];
        width_ = output.dims().d[2];
        planes_ = output.rowsOf(height_ * width_);
    }

    std::size_t count() const { return planes_.rows; }

    // Gives `object` the probabilities within its box, from the weights that end a row of `t`.
    // The logits are interpolated before the sigmoid, which gives smooth edges.
    void addMask(NvDsInferInstanceMaskInfo& object, const Table& t, std::size_t row) const {
        const auto xs = samplesAlong(object.left, object.width, network_.width, width_);
        const auto ys = samplesAlong(object.top, object.height, network_.height, height_);

        std::vector<float> logits(height_ * width_);
        for (std::size_t plane = 0; plane < count(); ++plane) {
            const float weight = t.at(row, t.fields - count() + plane);
            for (std::size_t y = ys.front().before; y <= ys.back().after; ++y) {
                for (std::size_t x = xs.front().before; x <= xs.back().after; ++x) {
                    logits[y * width_ + x] += weight * planes_.at(plane, y * width_ + x);
                }
            }
        }

        object.mask_width = xs.size();
        object.mask_height = ys.size();
        object.mask_size = xs.size() * ys.size() * sizeof(float);
        float* pixel = object.mask = new float[xs.size() * ys.size()];  // nvinfer deletes it.
        for (const Sample& y : ys) {
            const float *upper = &logits[y.before * width_], *lower = &logits[y.after * width_];
            for (const Sample& x : xs) {
                *pixel++ = sigmoid(y.mix(x.mix(upper[x.before], upper[x.after]),
                                         x.mix(lower[x.before], lower[x.after])));
            }
        }
    }

private:
    const NvDsInferNetworkInfo& network_;
    std::size_t height_ = 0, width_ = 0;
    Table planes_{};
};
