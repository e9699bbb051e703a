// The mean of a Bi-LSTM over gathered rows. Nothing is saved for the backward pass: running a tile again costs
// less than a trip to memory.
#include "cpu/bilstm_tile.h"
#include "cpu/work_queue.h"

namespace hetkern {
namespace {

// Tiles that a thread runs between two barriers of the backward pass; all of them wait there for their scatter.
constexpr int64_t kTilesInTurn = 2;

// The rows of one side of a [sides, rows, columns] tensor. A single one serves both.
Matrix side_of(const Tensor& tensor, int64_t side) {
  return {data<float>(tensor) + side % tensor.size(0) * tensor.stride(0), tensor.stride(1)};
}

std::array<Side, 2> sides_of(const Tensor& table, const OptionalTensor& neighbours, const Tensor& lengths,
                             const Tensor& weights, int64_t slots, int64_t hidden) {
  const int64_t units = weights.size(2) / 4, width = weights.size(1) - units - 1;
  const auto side = [&](int64_t index) {
    return Side{index,
                hidden,
                units,
                width,
                side_of(table, index),
                side_of(weights, index),
                data<int64_t>(neighbours),
                data<int64_t>(lengths),
                lengths.numel(),
                slots};
  };
  return {side(0), side(1)};
}

// table [1, nodes, width] or [2, nodes, 4 units], weights [2, units + width + 1, 4 units], out [2, rows, hidden]
void bilstm_mean_fwd(Tensor table, OptionalTensor neighbours, Tensor lengths, Tensor weights, int64_t slots,
                     Tensor out) {
  const auto sides = sides_of(table, neighbours, lengths, weights, slots, out.size(2));
  const Matrix outs[] = {side_of(out, 0), side_of(out, 1)};
  const int64_t tiles = (lengths.numel() + kLstmRows - 1) / kLstmRows;
  WorkQueue queue(2 * tiles, 1);
  queue.run([&] {
    Tile both[] = {Tile(sides[0]), Tile(sides[1])};
    queue.each([&](int64_t item) {
      const int64_t side = item / tiles;
      both[side].forward(item % tiles * kLstmRows);
      both[side].write_means(outs[side]);
    });
  });
}

// Writes d_table, if given, and adds to d_weights [2 teams, ...]. A team is two tasks, one for each side. Tiles go to
// tasks, and rows of d_table to threads, in a fixed order, so the sums repeat bit for bit.
void bilstm_mean_bwd(Tensor table, OptionalTensor neighbours, Tensor lengths, Tensor weights, int64_t slots,
                     Tensor grad, Tensor torch_weights, Tensor d_weights, OptionalTensor d_table) {
  const auto sides = sides_of(table, neighbours, lengths, weights, slots, grad.size(2));
  const int64_t tasks = d_weights.size(0), table_sides = table.size(0), columns = table.size(2);
  const int64_t count = tasks * kTilesInTurn, turn_rows = count / 2 * kLstmRows;
  std::vector<Tile> tiles;
  for (int64_t n = 0; n < count; ++n) tiles.emplace_back(sides[n % 2]);

  const auto run_tiles = [&](int64_t task, int64_t first_row) {
    for (int64_t n = task; n < count; n += tasks) {
      tiles[n].forward(first_row + n / 2 * kLstmRows);
      tiles[n].backward(side_of(grad, n % 2), side_of(torch_weights, n % 2), side_of(d_weights, task),
                        d_table.has_value());
    }
  };
  const auto scatter = [&](int64_t task) {
    const Matrix targets[] = {side_of(*d_table, 0), side_of(*d_table, 1)};
    for (int64_t n = 0; n < count; ++n)
      for (int64_t cell = 0; cell < tiles[n].cells(); ++cell) {
        const int64_t node = tiles[n].node_of(cell);
        if ((table_sides * node + n % table_sides) % tasks == task)
          add_scaled(targets[n % 2][node], 1.f, tiles[n].gradient_of(cell), columns);
      }
  };
  const auto each_task = [&](const auto& body) {
    parallel_for(0, tasks, 1, [&](int64_t first, int64_t last) {
      for (int64_t task = first; task < last; ++task) body(task);
    });
  };
  if (d_table) fill_with_zeros(*d_table);
  for (int64_t first_row = 0; first_row < sides[0].rows; first_row += turn_rows) {
    each_task([&](int64_t task) { run_tiles(task, first_row); });
    if (d_table) each_task(scatter);
  }
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(hetkern_cpu, m) {
  m.def(
      "bilstm_mean_fwd(Tensor table, Tensor? neighbours, Tensor lengths, Tensor weights, int slots, Tensor(a!) out)"
      " -> ()");
  m.def(
      "bilstm_mean_bwd(Tensor table, Tensor? neighbours, Tensor lengths, Tensor weights, int slots, Tensor grad,"
      " Tensor torch_weights, Tensor(a!) d_weights, Tensor(b!)? d_table) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(hetkern_cpu, CPU, m) {
  m.impl("bilstm_mean_fwd", TORCH_BOX(&bilstm_mean_fwd));
  m.impl("bilstm_mean_bwd", TORCH_BOX(&bilstm_mean_bwd));
}

}  // namespace hetkern
