// Semantic attention, a tile of rows at a time. See hetkern/ops/semantic_attention.py.
//
// `groups` holds the paths and the nodes of each node type in turn. z never reaches memory: each pass recomputes it.
// `hidden` [rows, units] holds the tanh and `means` [paths, units] its mean, both with the units padded.
#include <cmath>

#include "cpu/dense.h"
#include "cpu/multiply.h"

namespace hetkern {
namespace {

enum Activation : int64_t { kNone, kRelu, kElu };

constexpr int64_t kTileRows = 48;

// Consecutive rows of one path.
struct Tile {
  int64_t part, path, rows, message, node;  // the last two count rows of the messages and of the output
  bool is_first_path;
};

// Calls visit(tile, scratch) to cover the messages. A node's rows all belong to one part, whose scratch starts as
// zeros and has `scratch_width` floats for each row of a tile.
template <typename Visit>
void each_tile(const Parts& parts, const Numbers& groups, int64_t scratch_width, const Visit& visit) {
  parts.run([&](int64_t part) {
    std::vector<float> scratch(kTileRows * scratch_width);
    int64_t path = 0, message = 0, node = 0;
    for (size_t group = 0; group < groups.size(); group += 2) {
      const int64_t nodes = groups[group + 1], first = parts.first(part, nodes), last = parts.first(part + 1, nodes);
      for (int64_t nth = 0; nth < groups[group]; ++nth, ++path, message += nodes)
        for (int64_t at = first; at < last; at += kTileRows)
          visit(Tile{part, path, std::min(kTileRows, last - at), message + at, node + at, nth == 0}, scratch.data());
      node += nodes;
    }
  });
}

// Calls visit(first path, end path, what turns a sum over the type's nodes into a mean).
template <typename Visit>
void each_group(const Numbers& groups, const Visit& visit) {
  int64_t path = 0;
  for (size_t group = 0; group < groups.size(); path += groups[group], group += 2)
    visit(path, path + groups[group], 1.f / std::max<int64_t>(groups[group + 1], 1));
}

// e^x - 1 for x <= 88. Near 0 the subtraction would lose the digits, so a series serves there.
template <typename Vector>
HETKERN_INLINE Vector exponential_less_one(Vector x) {
  const Vector series = ((((x * (1.f / 720) + 1.f / 120) * x + 1.f / 24) * x + 1.f / 6) * x + 0.5f) * x * x + x;
  return x * x < 0.0625f ? series : exponential(x) - 1.f;
}

template <int Lanes>
HETKERN_INLINE Floats<Lanes> tanh_of(Floats<Lanes> x) {
  const Floats<Lanes> grown = exponential_less_one(minimum(2.f * x, splat<Lanes>(80.f)));
  return grown / (grown + 2.f);
}

// The width that `multiply` needs.
int64_t padded(int64_t width) { return (width + 15) / 16 * 16; }

std::vector<float> padded_copy(Strided from, int64_t height, int64_t width) {
  std::vector<float> copy(height * padded(width));
  for (int64_t row = 0; row < height; ++row)
    for (int64_t at = 0; at < width; ++at) copy[row * padded(width) + at] = from.at(row, at);
  return copy;
}

std::vector<float> padded_copy(const Tensor& vector) {
  return padded_copy({data<float>(vector), 0, 1}, 1, vector.numel());
}

struct Messages {
  Messages(const Tensor& messages, const OptionalTensor& bias, int64_t activation)
      : rows(data<float>(messages)), biases(data<float>(bias)), width(messages.size(1)), activation(activation) {}

  // The tile's z, written to the start of `scratch`.
  Rows<float> activated(const Tile& tile, float* scratch) const {
    const Rows<float> z{scratch, padded(width)};
    for (int64_t row = 0; row < tile.rows; ++row)
      across(width, [&](auto n, int64_t at) {
        const Floats<n> x = load<n>(rows + (tile.message + row) * width + at);
        store(z[row] + at, biases ? x + load<n>(biases + tile.path * width + at) : x);
      });
    for (float* at = z[0]; at < z[tile.rows]; at += kLanes) {  // the padding stays 0
      const Floats<kLanes> x = load<kLanes>(at), zero{};
      if (activation == kRelu) store(at, maximum(x, zero));
      if (activation == kElu) store(at, x < zero ? exponential_less_one(minimum(x, zero)) : x);
    }
    return z;
  }

  const float *rows, *biases;
  const int64_t width, activation;
};

using Tensors = std::vector<Tensor>;

// Fills `hidden`, `means` and `beta` from the scorer's weight, bias and query.
void weigh(const Parts& parts, const Numbers& groups, const Messages& messages, const Tensors& scorer,
           const Tensors& kept, float* beta) {
  const int64_t width = messages.width, units = kept[0].size(1);
  std::vector<float> weight = padded_copy({data<float>(scorer[0]), 1, width}, width, scorer[0].size(0));
  const std::vector<float> bias = padded_copy(scorer[1]), query = padded_copy(scorer[2]);
  const Rows<float> hidden{data<float>(kept[0]), units};
  PartialSums sums(parts, kept[1].numel());
  prefer_huge_pages(kept[0]);
  each_tile(parts, groups, padded(width), [&](const Tile& tile, float* scratch) {
    const Rows<float> own = hidden.from(tile.message);
    for (int64_t row = 0; row < tile.rows; ++row) std::copy(bias.begin(), bias.end(), own[row]);
    multiply(own, as_is(messages.activated(tile, scratch)), {weight.data(), units}, tile.rows, units, width);
    float* total = sums.of(tile.part) + tile.path * units;
    for (int64_t row = 0; row < tile.rows; ++row)
      for (int64_t at = 0; at < units; at += kLanes) {
        const Floats<kLanes> x = tanh_of<kLanes>(load<kLanes>(own[row] + at));
        store(own[row] + at, x);
        store(total + at, load<kLanes>(total + at) + x);
      }
  });
  float* means = data<float>(kept[1]);
  sums.write_totals(means);
  each_group(groups, [&](int64_t first, int64_t end, float share) {
    for (int64_t at = first * units; at < end * units; ++at) means[at] *= share;
    for (int64_t path = first; path < end; ++path) beta[path] = dot(means + path * units, query.data(), units);
    const float top = *std::max_element(beta + first, beta + end);
    float total = 0;
    for (int64_t path = first; path < end; ++path) total += beta[path] = std::exp(beta[path] - top);
    for (int64_t path = first; path < end; ++path) beta[path] /= total;
  });
}

// With a scorer, writes `beta` and `kept`, which is `hidden` and `means`. Without one, reads `beta`.
void semantic_attention_fwd(Numbers groups, Tensor rows, OptionalTensor bias, int64_t activation, Tensors scorer,
                            Tensors kept, Tensor beta, Tensor out) {
  const Messages messages(rows, bias, activation);
  const Parts parts(rows.size(0));
  const int64_t width = messages.width;
  float *weights = data<float>(beta), *results = data<float>(out);
  if (!scorer.empty()) weigh(parts, groups, messages, scorer, kept, weights);
  prefer_huge_pages(out);
  each_tile(parts, groups, padded(width), [&](const Tile& tile, float* scratch) {
    const Rows<float> z = messages.activated(tile, scratch), own{results + tile.node * width, width};
    if (tile.is_first_path) std::fill_n(own[0], tile.rows * width, 0.f);
    for (int64_t row = 0; row < tile.rows; ++row) add_scaled(own[row], weights[tile.path], z[row], width);
  });
}

// Adds to `d_beta` what reaches beta through the output.
void add_beta_gradient(const Parts& parts, const Numbers& groups, const Messages& messages, const float* grad,
                       const Tensor& d_beta) {
  const int64_t width = messages.width, paths = d_beta.numel();
  PartialSums sums(parts, paths);
  std::copy_n(data<float>(d_beta), paths, sums.of(0));
  each_tile(parts, groups, padded(width), [&](const Tile& tile, float* scratch) {
    const Rows<float> z = messages.activated(tile, scratch);
    float total = 0;
    for (int64_t row = 0; row < tile.rows; ++row) total += dot(grad + (tile.node + row) * width, z[row], width);
    sums.of(tile.part)[tile.path] += total;
  });
  sums.write_totals(data<float>(d_beta));
}

// The way back from beta through the scorer.
class ScorerGradients {
 public:
  ScorerGradients(const Parts& parts, const Numbers& groups, const Tensors& scorer, const Tensors& kept,
                  const float* beta, const float* d_beta)
      : true_units_(scorer[0].size(0)),
        units_(padded(true_units_)),
        true_width_(scorer[0].size(1)),
        width_(padded(true_width_)),
        hidden_{data<float>(kept[0]), units_},
        weight_(padded_copy({data<float>(scorer[0]), true_width_, 1}, true_units_, true_width_)),
        query_(padded_copy(scorer[2])),
        d_query_(units_),
        sums_(parts, units_ + true_units_ * width_) {
    each_group(groups, [&](int64_t first, int64_t end, float share) {
      const float expected = dot(beta + first, d_beta + first, end - first);
      for (int64_t path = first; path < end; ++path) {
        const float d_mean = beta[path] * (d_beta[path] - expected);
        add_scaled(d_query_.data(), d_mean, data<float>(kept[1]) + path * units_, units_);
        d_scores_.push_back(d_mean * share);
      }
    });
  }

  // Adds to `d_z` what reaches z through its scores. `scratch` has room for the tile's units.
  void add(const Tile& tile, Rows<float> z, Rows<float> d_z, float* scratch) {
    const Rows<float> d_hidden{scratch, units_};
    float* d_bias = sums_.of(tile.part);
    for (int64_t row = 0; row < tile.rows; ++row)
      for (int64_t at = 0; at < units_; at += kLanes) {
        const Floats<kLanes> x = load<kLanes>(hidden_[tile.message + row] + at);
        const Floats<kLanes> d = d_scores_[tile.path] * load<kLanes>(query_.data() + at) * (1.f - x * x);
        store(d_hidden[row] + at, d);
        store(d_bias + at, load<kLanes>(d_bias + at) + d);
      }
    multiply(d_z, as_is(d_hidden), {weight_.data(), width_}, tile.rows, width_, true_units_);
    multiply({d_bias + units_, width_}, transposed(d_hidden), z, true_units_, width_, tile.rows);
  }

  void write(const Tensors& d_scorer) const {
    std::vector<float> totals(units_ + true_units_ * width_);
    sums_.write_totals(totals.data());
    float* d_weight = data<float>(d_scorer[0]);
    for (int64_t unit = 0; unit < true_units_; ++unit)
      std::copy_n(totals.data() + units_ + unit * width_, true_width_, d_weight + unit * true_width_);
    std::copy_n(totals.data(), true_units_, data<float>(d_scorer[1]));
    std::copy_n(d_query_.data(), true_units_, data<float>(d_scorer[2]));
  }

 private:
  const int64_t true_units_, units_, true_width_, width_;
  const Rows<float> hidden_;
  std::vector<float> weight_, query_, d_query_;
  std::vector<float> d_scores_;  // for each path, the gradient of any one node's score
  PartialSums sums_;             // the gradients of the bias, then of the weight
};

// `d_beta` comes with beta's own gradient, and gains that through the output. A scorer needs it.
void semantic_attention_bwd(Numbers groups, Tensor rows, OptionalTensor bias, int64_t activation, Tensors scorer,
                            Tensors kept, Tensor beta, Tensor grad, OptionalTensor d_beta, Tensor d_rows,
                            OptionalTensor d_bias, Tensors d_scorer) {
  const Messages messages(rows, bias, activation);
  const Parts parts(rows.size(0));
  const int64_t width = messages.width, stride = padded(width), units = scorer.empty() ? 0 : kept[0].size(1);
  const float *grads = data<float>(grad), *weights = data<float>(beta);
  float* results = data<float>(d_rows);
  if (d_beta) add_beta_gradient(parts, groups, messages, grads, *d_beta);
  std::optional<ScorerGradients> through_scores;
  if (!scorer.empty()) through_scores.emplace(parts, groups, scorer, kept, weights, data<float>(d_beta));
  PartialSums sums(parts, d_bias ? d_bias->numel() : 0);
  prefer_huge_pages(d_rows);
  each_tile(parts, groups, 2 * stride + units, [&](const Tile& tile, float* scratch) {
    const Rows<float> z = messages.activated(tile, scratch), d_z = z.from(kTileRows);
    std::fill_n(d_z[0], tile.rows * stride, 0.f);
    if (through_scores) through_scores->add(tile, z, d_z, d_z[kTileRows]);
    for (int64_t row = 0; row < tile.rows; ++row) {
      float* own = results + (tile.message + row) * width;
      across(width, [&](auto n, int64_t at) {
        const Floats<n> x = load<n>(z[row] + at), zero{};
        Floats<n> d = load<n>(d_z[row] + at) + weights[tile.path] * load<n>(grads + (tile.node + row) * width + at);
        if (activation == kRelu) d = x <= zero ? zero : d;
        if (activation == kElu) d *= minimum(x, zero) + 1.f;
        store(own + at, d);
      });
      if (messages.biases) add_scaled(sums.of(tile.part) + tile.path * width, 1.f, own, width);
    }
  });
  sums.write_totals(data<float>(d_bias));
  if (through_scores) through_scores->write(d_scorer);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(hetkern_cpu, m) {
  m.def(
      "semantic_attention_fwd(int[] groups, Tensor messages, Tensor? bias, int activation, Tensor[] scorer, "
      "Tensor(a!)[] kept, Tensor(b!) beta, Tensor(c!) out) -> ()");
  m.def(
      "semantic_attention_bwd(int[] groups, Tensor messages, Tensor? bias, int activation, Tensor[] scorer, "
      "Tensor[] kept, Tensor beta, Tensor grad, Tensor(a!)? d_beta, Tensor(b!) d_messages, Tensor(c!)? d_bias, "
      "Tensor(d!)[] d_scorer) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(hetkern_cpu, CPU, m) {
  m.impl("semantic_attention_fwd", TORCH_BOX(&semantic_attention_fwd));
  m.impl("semantic_attention_bwd", TORCH_BOX(&semantic_attention_bwd));
}

}  // namespace hetkern
