// A linear layer and its gradients, on tiles of rows that stay in the cache. A weight is [outputs, inputs], with any
// strides.
#pragma once

#include "cpu/dense.h"
#include "cpu/multiply.h"

namespace hetkern {

class Linear {
 public:
  Linear(const Tensor& weight, const OptionalTensor& bias)
      : Linear(weight.size(1), weight.size(0), Strided::of(weight).transposed(), bias) {}

  // The layer that takes the gradient of the outputs to that of the inputs.
  static Linear back(const Tensor& weight) { return {weight.size(0), weight.size(1), Strided::of(weight), {}}; }

  // y = x weight' + bias. The rows of y must be padded.
  void apply(Matrix y, Matrix x, int64_t rows) const {
    for (int64_t row = 0; row < rows; ++row) copy(y[row], bias_[0], padded(outputs));
    multiply(y, strided(x), weight_, rows, padded(outputs), inputs);
  }

  const int64_t inputs, outputs;

 private:
  Linear(int64_t inputs, int64_t outputs, Strided by_input, const OptionalTensor& bias)
      : inputs(inputs), outputs(outputs), weight_(inputs, outputs, by_input), bias_(outputs, bias) {}

  Buffer weight_, bias_;
};

// The gradients of the weight and the bias.
class LinearGradients {
 public:
  LinearGradients(const Parts& parts, const Tensor& weight)
      : inputs_(weight.size(1)),
        outputs_(weight.size(0)),
        d_weight_(parts, outputs_, inputs_),
        d_bias_(parts, 1, outputs_) {}

  // Each part has sums as large as the weight. So that many threads do not multiply a large one, all of them together
  // get as much memory as the layer's inputs and outputs, and 64 MiB more.
  static Parts parts_for(int64_t rows, const Tensor& weight) {
    const int64_t floats = rows * (weight.size(0) + weight.size(1)) + (1 << 24);
    return Parts(rows, floats / std::max<int64_t>(weight.numel(), 1));
  }

  // The rows of x must be padded.
  void add(int64_t part, Matrix d_y, Matrix x, int64_t rows) {
    multiply(d_weight_.of(part), strided(d_y).transposed(), x, outputs_, padded(inputs_), rows);
    float* d_bias = d_bias_.of(part)[0];
    across(outputs_, [&](auto n, int64_t at) {
      Floats<n> total{};
      for (int64_t row = 0; row < rows; ++row) total += load<n>(d_y[row] + at);
      store(d_bias + at, load<n>(d_bias + at) + total);
    });
  }

  // The sums of all that was added, to contiguous tensors.
  void write(const Tensor& d_weight, const Tensor& d_bias) const {
    d_weight_.write_totals(data<float>(d_weight));
    d_bias_.write_totals(data<float>(d_bias));
  }

 private:
  const int64_t inputs_, outputs_;
  PartialSums d_weight_, d_bias_;
};

}  // namespace hetkern
