// A linear classifier and its cross-entropy, a tile of labelled nodes at a time. See hetkern/ops/classifier_loss.py.
// The logits never reach memory: each pass works them out.
#include <cmath>
#include <functional>

#include "cpu/linear.h"
#include "cpu/shuffles.h"

namespace hetkern {
namespace {

// What is known of a node's softmax once its logits have become e^(logit - top).
struct Softmax {
  float mass, shortfall;  // the sum of those, and how far the label's logit was below the top
};

HETKERN_INLINE Softmax exponentiate(float* logits, int64_t classes, int64_t label) {
  const float own = logits[label];
  const auto read = [&](int64_t at) {
    const Vector none = splat<kLanes>(-INFINITY);
    return lane_numbers<kLanes>() < lanes_left<kLanes>(at, classes) ? load<kLanes>(logits + at) : none;
  };
  Vector top = read(0), mass{};
  for (int64_t at = kLanes; at < classes; at += kLanes) top = maximum(top, read(at));
  top = folded(top, [](Vector a, Vector b) { return maximum(a, b); });
  for (int64_t at = 0; at < classes; at += kLanes) {
    const Vector x = exponential(read(at) - top);
    store(logits + at, x), mass += x;
  }
  return {folded(mass, std::plus<>())[0], top[0] - own};
}

// The labelled nodes `ids`, with their rows of z and their logits.
struct Tile {
  int64_t part, rows;
  const int64_t* ids;
  Matrix z, logits;
};

template <typename Visit>
void each_tile(const Parts& parts, const Tensor& labelled, const Tensor& z, const Linear& layer, const Visit& visit) {
  const int64_t *ids = data<int64_t>(labelled), count = labelled.numel();
  const Matrix every = Matrix::of(z);
  parts.run([&](int64_t part) {
    const Buffer own(kTileRows, layer.inputs), logits(kTileRows, layer.outputs);
    parts.each_tile(part, count, [&](int64_t first, int64_t rows) {
      for (int64_t row = 0; row < rows; ++row) copy(own[row], every[ids[first + row]], layer.inputs);
      layer.apply(logits, own, rows);
      visit(Tile{part, rows, ids + first, own, logits});
    });
  });
}

// out = scale * the sum of the labelled nodes' losses
void classifier_loss_fwd(Tensor z, Tensor weight, Tensor bias, Tensor labels, Tensor labelled, double scale,
                         Tensor out) {
  const Linear layer(weight, bias);
  const Parts parts(labelled.numel());
  const int64_t* label = data<int64_t>(labels);
  PartialSums losses(parts, 1, 1);
  each_tile(parts, labelled, z, layer, [&](const Tile& tile) {
    float total = 0;
    for (int64_t row = 0; row < tile.rows; ++row) {
      const Softmax softmax = exponentiate(tile.logits[row], layer.outputs, label[tile.ids[row]]);
      total += softmax.shortfall + std::log(softmax.mass);
    }
    losses.of(tile.part)[0][0] += total * scale;
  });
  losses.write_totals(data<float>(out));
}

// The logits' gradient is scale * (softmax - onehot(label)).
void classifier_loss_bwd(Tensor z, Tensor weight, Tensor bias, Tensor labels, Tensor labelled, double scale, Tensor d_z,
                         Tensor d_weight, Tensor d_bias) {
  const Linear layer(weight, bias), back = Linear::back(weight);
  const Parts parts = LinearGradients::parts_for(labelled.numel(), weight);
  const int64_t* label = data<int64_t>(labels);
  const Matrix results = Matrix::of(d_z);
  LinearGradients gradients(parts, weight);
  labelled.numel() < z.size(0) ? fill_with_zeros(d_z) : prefer_huge_pages(d_z);
  each_tile(parts, labelled, z, layer, [&](const Tile& tile) {
    for (int64_t row = 0; row < tile.rows; ++row) {
      float* logits = tile.logits[row];
      const int64_t own = label[tile.ids[row]];
      const float factor = float(scale) / exponentiate(logits, layer.outputs, own).mass;
      for (int64_t at = 0; at < layer.outputs; at += kLanes) store(logits + at, factor * load<kLanes>(logits + at));
      logits[own] -= float(scale);
    }
    gradients.add(tile.part, tile.logits, tile.z, tile.rows);
    back.apply(tile.z, tile.logits, tile.rows);
    for (int64_t row = 0; row < tile.rows; ++row) copy(results[tile.ids[row]], tile.z[row], layer.inputs);
  });
  gradients.write(d_weight, d_bias);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(hetkern_cpu, m) {
  m.def(
      "classifier_loss_fwd(Tensor z, Tensor weight, Tensor bias, Tensor labels, Tensor labelled, float scale, "
      "Tensor(a!) out) -> ()");
  m.def(
      "classifier_loss_bwd(Tensor z, Tensor weight, Tensor bias, Tensor labels, Tensor labelled, float scale, "
      "Tensor(a!) d_z, Tensor(b!) d_weight, Tensor(c!) d_bias) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(hetkern_cpu, CPU, m) {
  m.impl("classifier_loss_fwd", TORCH_BOX(&classifier_loss_fwd));
  m.impl("classifier_loss_bwd", TORCH_BOX(&classifier_loss_bwd));
}

}  // namespace hetkern
