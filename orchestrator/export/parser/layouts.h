// A reader for each layout of a detector's outputs. It returns false if their shapes do not fit.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <vector>

#include "outputs.h"

// In pixels of the network's input.
struct Box {
    float left, top, right, bottom;
};

struct Candidate {
    Box box;
    float score;
    unsigned classId;
    std::size_t row;
};

// Keeps the candidates that reach their class's threshold.
struct Collector {
    const NvDsInferNetworkInfo& network;
    const NvDsInferParseDetectionParams& params;
    std::vector<Candidate> candidates{};

    void add(std::size_t row, const Box& box, float score, float classId) {
        // Each test is written so that a NaN fails it.
        const float rounded = std::round(classId);
        if (!(rounded >= 0 && rounded < params.numClassesConfigured)) return;
        const auto id = static_cast<unsigned>(rounded);
        if (score >= params.perClassPreclusterThreshold[id]) {
            candidates.push_back({box, score, id, row});
        }
    }

    Box inPixels(const Box& fractions) const {
        return {fractions.left * network.width, fractions.top * network.height,
                fractions.right * network.width, fractions.bottom * network.height};
    }
};

inline Box around(float x, float y, float width, float height) {
    return {x - width / 2, y - height / 2, x + width / 2, y + height / 2};
}

// From a row that starts with a centre and a size.
inline Box centred(const Table& t, std::size_t row) {
    return around(t.at(row, 0), t.at(row, 1), t.at(row, 2), t.at(row, 3));
}

// From a row that has left, top, right and bottom at `first`.
inline Box edges(const Table& t, std::size_t row, std::size_t first = 0) {
    return {t.at(row, first), t.at(row, first + 1), t.at(row, first + 2), t.at(row, first + 3)};
}

inline float sigmoid(float logit) { return 1 / (1 + std::exp(-logit)); }

// Left, top, width and height as fractions, objectness, class, and class probability.
inline bool readDarknet(const Table& t, Collector& found) {
    if (t.fields != 7) return false;
    for (std::size_t row = 0; row < t.rows; ++row) {
        const float left = t.at(row, 0), top = t.at(row, 1);
        const Box box = found.inPixels({left, top, left + t.at(row, 2), top + t.at(row, 3)});
        found.add(row, box, t.at(row, 4) * t.at(row, 6), t.at(row, 5));
    }
    return true;
}

// Image, class, score, and edges as fractions.
inline bool readSsd(const Table& t, Collector& found) {
    if (t.fields != 7) return false;
    for (std::size_t row = 0; row < t.rows; ++row) {
        found.add(row, found.inPixels(edges(t, row, 3)), t.at(row, 2), t.at(row, 1));
    }
    return true;
}

// Centre and size in pixels, objectness, and a probability for each class.
inline bool readYolov5(const Table& t, Collector& found) {
    if (t.fields <= 5) return false;
    for (std::size_t row = 0; row < t.rows; ++row) {
        const std::size_t best = t.best(row, 5);
        found.add(row, centred(t, row), t.at(row, 4) * t.at(row, best), best - 5);
    }
    return true;
}

// As YOLOv5, but a box is an offset from its cell and the log of its size, in cells.
// The grids have strides of 8, 16 and 32, and in a P6 model 64 too.
inline bool readYolox(const Table& t, Collector& found) {
    if (t.fields <= 5) return false;
    std::size_t row = 0;
    for (unsigned stride = 8; stride <= 32 || (stride == 64 && row < t.rows); stride *= 2) {
        const unsigned across = found.network.width / stride, down = found.network.height / stride;
        if (row + across * down > t.rows) return false;
        for (unsigned cell = 0; cell < across * down; ++cell, ++row) {
            const float x = t.at(row, 0) + cell % across, y = t.at(row, 1) + cell / across;
            const Box box = around(x * stride, y * stride, std::exp(t.at(row, 2)) * stride,
                                   std::exp(t.at(row, 3)) * stride);
            const std::size_t best = t.best(row, 5);
            found.add(row, box, t.at(row, 4) * t.at(row, best), best - 5);
        }
    }
    return row == t.rows;
}

// Centre and size in pixels, and a score for each class.
inline bool readYolov8(const Table& t, Collector& found) {
    if (t.fields <= 4) return false;
    for (std::size_t row = 0; row < t.rows; ++row) {
        const std::size_t best = t.best(row, 4);
        found.add(row, centred(t, row), t.at(row, best), best - 4);
    }
    return true;
}

// Edges in pixels, score and class.
inline bool readEndToEnd(const Table& t, Collector& found) {
    if (t.fields != 6) return false;
    for (std::size_t row = 0; row < t.rows; ++row) {
        found.add(row, edges(t, row), t.at(row, 4), t.at(row, 5));
    }
    return true;
}

// Centre and size as fractions, score and class.
inline bool readRtDetr(const Table& t, Collector& found) {
    if (t.fields != 6) return false;
    for (std::size_t row = 0; row < t.rows; ++row) {
        found.add(row, found.inPixels(centred(t, row)), t.at(row, 4), t.at(row, 5));
    }
    return true;
}

// As YOLOv8, but in fractions.
inline bool readRtDetrScores(const Table& t, Collector& found) {
    if (!readYolov8(t, found)) return false;
    for (Candidate& each : found.candidates) each.box = found.inPixels(each.box);
    return true;
}

// Centre and size as fractions, and logits for a softmax. The last stands for no object.
inline bool readDetr(const Table& boxes, const Table& logits, Collector& found) {
    if (boxes.fields != 4 || logits.fields < 2 || logits.rows != boxes.rows) return false;
    for (std::size_t row = 0; row < boxes.rows; ++row) {
        const std::size_t best = logits.withoutLast(1).best(row, 0);
        float sum = 0;
        for (std::size_t field = 0; field < logits.fields; ++field) {
            sum += std::exp(logits.at(row, field) - logits.at(row, best));
        }
        found.add(row, found.inPixels(centred(boxes, row)), 1 / sum, best);
    }
    return true;
}

// Centre and size as fractions, and each class's logit for a sigmoid.
inline bool readDetrSigmoid(const Table& boxes, const Table& logits, Collector& found) {
    if (boxes.fields != 4 || !logits.fields || logits.rows != boxes.rows) return false;
    for (std::size_t row = 0; row < boxes.rows; ++row) {
        const std::size_t best = logits.best(row, 0);
        found.add(row, found.inPixels(centred(boxes, row)), sigmoid(logits.at(row, best)), best);
    }
    return true;
}

// Edges in pixels, with the scores and the classes apart.
inline bool readDetrDecoded(const Table& boxes, const Table& scores, const Table& labels,
                            Collector& found) {
    if (boxes.fields != 4 || scores.rows != boxes.rows || labels.rows != boxes.rows) return false;
    for (std::size_t row = 0; row < boxes.rows; ++row) {
        found.add(row, edges(boxes, row), scores.at(row, 0), labels.at(row, 0));
    }
    return true;
}
