// Semantic attention, a tile of rows at a time. See hetkern/ops/semantic_attention.py.
//
// `groups` holds the paths and the nodes of each node type in turn. z never reaches memory: each pass recomputes it.
// `hidden` [rows, units] holds the tanh and `means` [paths, units] its mean, both with the units padded.
#include <cmath>

#include "cpu/linear.h"

namespace hetkern {
namespace {

enum Activation : int64_t { kNone, kRelu, kElu };

// Calls visit(first path, end path, what turns a sum over the type's nodes into a mean).
template <typename Visit>
void each_group(const Numbers& groups, const Visit& visit) {
  int64_t path = 0;
  for (size_t group = 0; group < groups.size(); path += groups[group], group += 2)
    visit(path, path + groups[group], 1.f / std::max<int64_t>(groups[group + 1], 1));
}

// e^x - 1 for x <= 88. Near 0 the subtraction would lose the digits, so a series serves there.
HETKERN_INLINE Vector exponential_less_one(Vector x) {
  const Vector series = ((((x * (1.f / 720) + 1.f / 120) * x + 1.f / 24) * x + 1.f / 6) * x + 0.5f) * x * x + x;
  return x * x < 0.0625f ? series : exponential(x) - 1.f;
}

HETKERN_INLINE Vector tanh_of(Vector x) {
  const Vector grown = exponential_less_one(minimum(2.f * x, splat<kLanes>(80.f)));
  return grown / (grown + 2.f);
}

struct Messages {
  Messages(const Numbers& groups, const Tensor& messages, const OptionalTensor& bias, int64_t activation, Parts parts)
      : groups(groups),
        parts(parts),
        width(messages.size(1)),
        activation(activation),
        rows(Matrix::of(messages)),
        biases{data<float>(bias), width} {}

  void activate(Matrix z, int64_t path, int64_t first, int64_t count) const {
    for (int64_t row = 0; row < count; ++row)
      across(width, [&](auto n, int64_t at) {
        const Floats<n> x = load<n>(rows[first + row] + at);
        store(z[row] + at, biases.first ? x + load<n>(biases[path] + at) : x);
      });
    for (int64_t row = 0; row < count; ++row)
      for (float* at = z[row]; at < z[row] + width; at += kLanes) {
        const Vector x = load<kLanes>(at), zero{};
        if (activation == kRelu) store(at, maximum(x, zero));
        if (activation == kElu) store(at, x < zero ? exponential_less_one(minimum(x, zero)) : x);
      }
  }

  const Numbers& groups;
  const Parts parts;
  const int64_t width, activation;
  const Matrix rows, biases;
};

// Consecutive rows of one path.
struct Tile {
  int64_t part, path, rows, message, node;  // the last two count rows of the messages and of the output
  bool is_first_path;
  Matrix z;
};

// Calls visit(tile) to cover a part's share of the messages. A node's rows all belong to one part.
template <typename Visit>
void each_tile(const Messages& messages, int64_t part, const Visit& visit) {
  const Buffer z(kTileRows, messages.width);
  int64_t path = 0, message = 0, node = 0;
  for (size_t group = 0; group < messages.groups.size(); group += 2) {
    const int64_t nodes = messages.groups[group + 1];
    for (int64_t nth = 0; nth < messages.groups[group]; ++nth, ++path, message += nodes)
      messages.parts.each_tile(part, nodes, [&](int64_t first, int64_t rows) {
        messages.activate(z, path, message + first, rows);
        visit(Tile{part, path, rows, message + first, node + first, nth == 0, z});
      });
    node += nodes;
  }
}

template <typename Visit>
void each_tile(const Messages& messages, const Visit& visit) {
  messages.parts.run([&](int64_t part) { each_tile(messages, part, visit); });
}

using Tensors = std::vector<Tensor>;

// Fills `hidden`, `means` and `beta` from the scorer's weight, bias and query.
void weigh(const Messages& messages, const Tensors& scorer, const Tensors& kept, float* beta) {
  const Linear layer(scorer[0], scorer[1]);
  const Matrix hidden = Matrix::of(kept[0]), means = Matrix::of(kept[1]);
  const int64_t units = kept[1].size(1);
  PartialSums sums(messages.parts, kept[1].size(0), units);
  prefer_huge_pages(kept[0]);
  each_tile(messages, [&](const Tile& tile) {
    const Matrix own = hidden.from(tile.message);
    layer.apply(own, tile.z, tile.rows);
    float* total = sums.of(tile.part)[tile.path];
    for (int64_t row = 0; row < tile.rows; ++row)
      for (int64_t at = 0; at < units; at += kLanes) {
        const Vector x = tanh_of(load<kLanes>(own[row] + at));
        store(own[row] + at, x);
        store(total + at, load<kLanes>(total + at) + x);
      }
  });
  sums.write_totals(means[0]);
  each_group(messages.groups, [&](int64_t first, int64_t end, float share) {
    for (float* mean = means[first]; mean < means[end]; ++mean) *mean *= share;
    for (int64_t path = first; path < end; ++path) beta[path] = dot(means[path], data<float>(scorer[2]), layer.outputs);
    const float top = *std::max_element(beta + first, beta + end);
    float total = 0;
    for (int64_t path = first; path < end; ++path) total += beta[path] = std::exp(beta[path] - top);
    for (int64_t path = first; path < end; ++path) beta[path] /= total;
  });
}

// With a scorer, writes `beta` and `kept`, which is `hidden` and `means`. Without one, reads `beta`.
void semantic_attention_fwd(Numbers groups, Tensor rows, OptionalTensor bias, int64_t activation, Tensors scorer,
                            Tensors kept, Tensor beta, Tensor out) {
  const Messages messages(groups, rows, bias, activation, Parts(rows.size(0)));
  const Matrix results = Matrix::of(out);
  float* weights = data<float>(beta);
  if (!scorer.empty()) weigh(messages, scorer, kept, weights);
  prefer_huge_pages(out);
  each_tile(messages, [&](const Tile& tile) {
    const Matrix own = results.from(tile.node);
    if (tile.is_first_path) own.clear(tile.rows);
    for (int64_t row = 0; row < tile.rows; ++row) add_scaled(own[row], weights[tile.path], tile.z[row], messages.width);
  });
}

// Adds to `d_beta` what reaches beta through the output.
void add_beta_gradient(const Messages& messages, Matrix grad, const Tensor& d_beta) {
  PartialSums sums(messages.parts, 1, d_beta.numel());
  std::copy_n(data<float>(d_beta), d_beta.numel(), sums.of(0)[0]);
  each_tile(messages, [&](const Tile& tile) {
    float total = 0;
    for (int64_t row = 0; row < tile.rows; ++row) total += dot(grad[tile.node + row], tile.z[row], messages.width);
    sums.of(tile.part)[0][tile.path] += total;
  });
  sums.write_totals(data<float>(d_beta));
}

// The way back from beta through the scorer.
class ScorerGradients {
 public:
  ScorerGradients(const Messages& messages, const Tensors& scorer, const Tensors& kept, const float* beta,
                  const float* d_beta)
      : units_(scorer[2].numel()),
        hidden_(Matrix::of(kept[0])),
        query_(units_, scorer[2]),
        d_query_(1, units_),
        back_(Linear::back(scorer[0])),
        gradients_(messages.parts, scorer[0]) {
    each_group(messages.groups, [&](int64_t first, int64_t end, float share) {
      const float expected = dot(beta + first, d_beta + first, end - first);
      for (int64_t path = first; path < end; ++path) {
        const float d_mean = beta[path] * (d_beta[path] - expected);
        add_scaled(d_query_[0], d_mean, Matrix::of(kept[1])[path], units_);
        d_scores_.push_back(d_mean * share);
      }
    });
  }

  // Sets `d_z` to what reaches z through its scores. `d_hidden` is scratch.
  void add(const Tile& tile, Matrix d_z, Matrix d_hidden) {
    const float d_score = d_scores_[tile.path];
    for (int64_t row = 0; row < tile.rows; ++row)
      for (int64_t at = 0; at < units_; at += kLanes) {
        const Vector x = load<kLanes>(hidden_[tile.message + row] + at);
        store(d_hidden[row] + at, d_score * load<kLanes>(query_[0] + at) * (1.f - x * x));
      }
    back_.apply(d_z, d_hidden, tile.rows);
    gradients_.add(tile.part, d_hidden, tile.z, tile.rows);
  }

  void write(const Tensors& d_scorer) const {
    gradients_.write(d_scorer[0], d_scorer[1]);
    std::copy_n(d_query_[0], units_, data<float>(d_scorer[2]));
  }

 private:
  const int64_t units_;
  const Matrix hidden_;
  const Buffer query_, d_query_;
  std::vector<float> d_scores_;  // for each path, the gradient of any one node's score
  const Linear back_;
  LinearGradients gradients_;
};

// `d_beta` comes with beta's own gradient, and gains that through the output. A scorer needs it.
void semantic_attention_bwd(Numbers groups, Tensor rows, OptionalTensor bias, int64_t activation, Tensors scorer,
                            Tensors kept, Tensor beta, Tensor grad, OptionalTensor d_beta, Tensor d_rows,
                            OptionalTensor d_bias, Tensors d_scorer) {
  const Parts parts = scorer.empty() ? Parts(rows.size(0)) : LinearGradients::parts_for(rows.size(0), scorer[0]);
  const Messages messages(groups, rows, bias, activation, parts);
  const int64_t width = messages.width, units = scorer.empty() ? 0 : scorer[2].numel();
  const Matrix grads = Matrix::of(grad), results = Matrix::of(d_rows);
  const float* weights = data<float>(beta);
  if (d_beta) add_beta_gradient(messages, grads, *d_beta);
  std::optional<ScorerGradients> through_scores;
  if (!scorer.empty()) through_scores.emplace(messages, scorer, kept, weights, data<float>(d_beta));
  PartialSums sums(parts, d_bias ? beta.numel() : 0, width);
  prefer_huge_pages(d_rows);
  parts.run([&](int64_t part) {
    const Buffer d_z(kTileRows, width), d_hidden(kTileRows, units);
    each_tile(messages, part, [&](const Tile& tile) {
      if (through_scores) through_scores->add(tile, d_z, d_hidden);
      for (int64_t row = 0; row < tile.rows; ++row) {
        float* own = results[tile.message + row];
        across(width, [&](auto n, int64_t at) {
          const Floats<n> x = load<n>(tile.z[row] + at), zero{};
          Floats<n> d = load<n>(d_z[row] + at) + weights[tile.path] * load<n>(grads[tile.node + row] + at);
          if (activation == kRelu) d = x <= zero ? zero : d;
          if (activation == kElu) d *= minimum(x, zero) + 1.f;
          store(own + at, d);
        });
        if (d_bias) add_scaled(sums.of(part)[tile.path], 1.f, own, width);
      }
    });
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
