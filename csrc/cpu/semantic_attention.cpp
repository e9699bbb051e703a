// Semantic attention, less its matrix products, which are torch's. See hetkern/ops/semantic_attention.py.
//
// `groups` holds the paths and the nodes of each node type in turn.
#include <cmath>

#include "cpu/dense.h"

namespace hetkern {
namespace {

enum Activation : int64_t { kNone, kRelu, kElu };

struct Row {
  int64_t part, path, message, node;  // the last two count rows of the messages and of the output
  bool is_first_path;
};

// Calls visit(row) for each row of the messages. A node's rows all belong to one part.
template <typename Visit>
void each_row(const Parts& parts, const Numbers& groups, const Visit& visit) {
  parts.run([&](int64_t part) {
    int64_t path = 0, message = 0, node = 0;
    for (size_t group = 0; group < groups.size(); group += 2) {
      const int64_t nodes = groups[group + 1], first = parts.first(part, nodes), last = parts.first(part + 1, nodes);
      for (int64_t nth = 0; nth < groups[group]; ++nth, ++path, message += nodes)
        for (int64_t at = first; at < last; ++at) visit(Row{part, path, message + at, node + at, nth == 0});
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

void semantic_activate(Numbers groups, Tensor messages, OptionalTensor bias, int64_t activation, Tensor z) {
  const int64_t width = z.size(1);
  const float *from = data<float>(messages), *biases = data<float>(bias);
  float* to = data<float>(z);
  prefer_huge_pages(z);
  each_row(Parts(z.size(0)), groups, [&](Row row) {
    across(width, [&](auto n, int64_t at) {
      const Floats<n> zero{};
      Floats<n> x = load<n>(from + row.message * width + at);
      if (biases) x += load<n>(biases + row.path * width + at);
      if (activation == kRelu) x = maximum(x, zero);
      if (activation == kElu) x = x < zero ? exponential_less_one(minimum(x, zero)) : x;
      store(to + row.message * width + at, x);
    });
  });
}

// Takes the tanh of `hidden` in place, and gives each path's mean of that and its weight.
void semantic_weigh(Numbers groups, Tensor hidden, Tensor query, Tensor means, Tensor beta) {
  const int64_t width = hidden.size(1);
  float *cells = data<float>(hidden), *mean = data<float>(means), *weights = data<float>(beta);
  const Parts parts(hidden.size(0));
  PartialSums sums(parts, means.numel());
  each_row(parts, groups, [&](Row row) {
    float *own = cells + row.message * width, *total = sums.of(row.part) + row.path * width;
    across(width, [&](auto n, int64_t at) {
      const Floats<n> x = tanh_of<n>(load<n>(own + at));
      store(own + at, x);
      store(total + at, load<n>(total + at) + x);
    });
  });
  sums.write_totals(mean);
  each_group(groups, [&](int64_t first, int64_t end, float share) {
    for (int64_t at = first * width; at < end * width; ++at) mean[at] *= share;
    for (int64_t path = first; path < end; ++path) weights[path] = dot(mean + path * width, data<float>(query), width);
    const float top = *std::max_element(weights + first, weights + end);
    float total = 0;
    for (int64_t path = first; path < end; ++path) total += weights[path] = std::exp(weights[path] - top);
    for (int64_t path = first; path < end; ++path) weights[path] /= total;
  });
}

void semantic_combine(Numbers groups, Tensor z, Tensor beta, Tensor out) {
  const int64_t width = z.size(1);
  const float *from = data<float>(z), *weights = data<float>(beta);
  float* to = data<float>(out);
  prefer_huge_pages(out);
  each_row(Parts(z.size(0)), groups, [&](Row row) {
    if (row.is_first_path) std::fill_n(to + row.node * width, width, 0.f);
    add_scaled(to + row.node * width, weights[row.path], from + row.message * width, width);
  });
}

// The gradient that reaches beta through the output.
void semantic_combine_bwd(Numbers groups, Tensor grad, Tensor z, Tensor d_beta) {
  const int64_t width = z.size(1);
  const float *grads = data<float>(grad), *rows = data<float>(z);
  const Parts parts(z.size(0));
  PartialSums sums(parts, d_beta.numel());
  each_row(parts, groups, [&](Row row) {
    sums.of(row.part)[row.path] += dot(grads + row.node * width, rows + row.message * width, width);
  });
  sums.write_totals(data<float>(d_beta));
}

// Turns `d_beta` into the gradient of each path's score, and gives that of `hidden` before its tanh.
void semantic_weigh_bwd(Numbers groups, Tensor hidden, Tensor query, Tensor beta, Tensor d_beta, Tensor d_hidden) {
  const int64_t width = hidden.size(1);
  const float *cells = data<float>(hidden), *q = data<float>(query), *weights = data<float>(beta);
  float *d_score = data<float>(d_beta), *to = data<float>(d_hidden);
  prefer_huge_pages(d_hidden);
  std::vector<float> each_node(beta.numel());
  each_group(groups, [&](int64_t first, int64_t end, float share) {
    const float expected = dot(weights + first, d_score + first, end - first);
    for (int64_t path = first; path < end; ++path) {
      d_score[path] = weights[path] * (d_score[path] - expected);
      each_node[path] = d_score[path] * share;
    }
  });
  each_row(Parts(hidden.size(0)), groups, [&](Row row) {
    across(width, [&](auto n, int64_t at) {
      const Floats<n> x = load<n>(cells + row.message * width + at);
      store(to + row.message * width + at, each_node[row.path] * load<n>(q + at) * (1.f - x * x));
    });
  });
}

// `d_z` comes with the gradient through the scores, and leaves as the whole gradient of the messages.
void semantic_activate_bwd(Numbers groups, Tensor grad, Tensor z, Tensor beta, int64_t activation, Tensor d_z,
                           OptionalTensor d_bias) {
  const int64_t width = z.size(1), bias_size = d_bias ? d_bias->numel() : 0;
  const float *grads = data<float>(grad), *rows = data<float>(z), *weights = data<float>(beta);
  float* to = data<float>(d_z);
  const Parts parts(z.size(0));
  PartialSums sums(parts, bias_size);
  each_row(parts, groups, [&](Row row) {
    float* own = to + row.message * width;
    across(width, [&](auto n, int64_t at) {
      const Floats<n> x = load<n>(rows + row.message * width + at), zero{};
      Floats<n> d = load<n>(own + at) + weights[row.path] * load<n>(grads + row.node * width + at);
      if (activation == kRelu) d = x <= zero ? zero : d;
      if (activation == kElu) d *= minimum(x, zero) + 1.f;
      store(own + at, d);
    });
    if (bias_size) add_scaled(sums.of(row.part) + row.path * width, 1.f, own, width);
  });
  sums.write_totals(data<float>(d_bias));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(hetkern_cpu, m) {
  m.def("semantic_activate(int[] groups, Tensor messages, Tensor? bias, int activation, Tensor(a!) z) -> ()");
  m.def("semantic_weigh(int[] groups, Tensor(a!) hidden, Tensor query, Tensor(b!) means, Tensor(c!) beta) -> ()");
  m.def("semantic_combine(int[] groups, Tensor z, Tensor beta, Tensor(a!) out) -> ()");
  m.def("semantic_combine_bwd(int[] groups, Tensor grad, Tensor z, Tensor(a!) d_beta) -> ()");
  m.def(
      "semantic_weigh_bwd(int[] groups, Tensor hidden, Tensor query, Tensor beta, Tensor(a!) d_beta, "
      "Tensor(b!) d_hidden) -> ()");
  m.def(
      "semantic_activate_bwd(int[] groups, Tensor grad, Tensor z, Tensor beta, int activation, Tensor(a!) d_z, "
      "Tensor(b!)? d_bias) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(hetkern_cpu, CPU, m) {
  m.impl("semantic_activate", TORCH_BOX(&semantic_activate));
  m.impl("semantic_weigh", TORCH_BOX(&semantic_weigh));
  m.impl("semantic_combine", TORCH_BOX(&semantic_combine));
  m.impl("semantic_combine_bwd", TORCH_BOX(&semantic_combine_bwd));
  m.impl("semantic_weigh_bwd", TORCH_BOX(&semantic_weigh_bwd));
  m.impl("semantic_activate_bwd", TORCH_BOX(&semantic_activate_bwd));
}

}  // namespace hetkern
