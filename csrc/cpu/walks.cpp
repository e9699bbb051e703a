// Random walks: the twin of hetkern/ops/plain/walks.py, which says what they compute.
//
// A move is two loads that depend on each other and miss the cache. So a thread moves a group of walkers in turn,
// and prefetches for each what its next stage will read.
#include <algorithm>
#include <numeric>
#include <vector>

#include "cpu/draws.h"
#include "cpu/node_index.h"

namespace hetkern {
namespace {

constexpr int kGroup = 64;

struct Graph {
  const int64_t* indptr;
  const int32_t* indices;

  HETKERN_INLINE bool is_dead_end(int32_t node) const { return indptr[node] == indptr[node + 1]; }

  // The first half of a move: where in `indices` the next node stands.
  HETKERN_INLINE const int32_t* choose(int32_t node, uint64_t bits) const {
    const int32_t* next = indices + indptr[node] + below(bits, indptr[node + 1] - indptr[node]);
    __builtin_prefetch(next);
    return next;
  }

  HETKERN_INLINE int32_t stand_at(int32_t node) const {
    __builtin_prefetch(indptr + node);
    return node;
  }
};

struct Types {
  const int32_t* bounds;
  int count;

  explicit Types(const Tensor& tensor) : bounds(data<int32_t>(tensor)), count(tensor.numel() - 1) {}

  HETKERN_INLINE int of(int32_t node) const {
    int type = 0;
    for (int later = 1; later < count; ++later) type += node >= bounds[later];
    return type;
  }
};

// Calls work(first, count) on each group of rows.
template <typename Work>
void for_groups(int64_t rows, Work work) {
  parallel_for(0, rows, kGroup, [&](int64_t first, int64_t last) {
    for (; first < last; first += kGroup) work(first, static_cast<int>(std::min<int64_t>(kGroup, last - first)));
  });
}

void uniform_walks(Tensor indptr, Tensor indices, Tensor starts, int64_t key, Tensor out) {
  const Graph graph{data<int64_t>(indptr), data<int32_t>(indices)};
  const int64_t length = out.size(1);
  const int32_t* start = data<int32_t>(starts);
  int32_t* all_walks = data<int32_t>(out);
  for_groups(starts.numel(), [=](int64_t first, int count) {
    int32_t* walks = all_walks + first * length;
    uint64_t keys[kGroup];
    const int32_t* next[kGroup];
    for (int lane = 0; lane < count; ++lane) {
      keys[lane] = draw(key, first + lane);
      walks[lane * length] = graph.stand_at(start[first + lane]);
    }
    for (int64_t move = 1; move < length; ++move) {
      for (int lane = 0; lane < count; ++lane) {
        const int32_t node = walks[lane * length + move - 1];
        next[lane] = node < 0 || graph.is_dead_end(node) ? nullptr : graph.choose(node, draw(keys[lane], move));
      }
      for (int lane = 0; lane < count; ++lane)
        walks[lane * length + move] = next[lane] ? graph.stand_at(*next[lane]) : -1;
    }
  });
}

struct Walker {
  uint64_t key, bits;  // `bits` decides the coming move, which sets out from `node`
  const int32_t* next;
  int32_t *room, *visited;  // what is left of each type's cap, and where the next visit goes
  int32_t start, node, wanted;
};

void restart_walks(Tensor indptr, Tensor indices, Tensor bounds, Tensor caps, Tensor starts, Tensor streams,
                   int64_t max_moves, int64_t threshold, int64_t key, Tensor out) {
  const Graph graph{data<int64_t>(indptr), data<int32_t>(indices)};
  const Types types(bounds);
  const int32_t visits = out.size(1), *cap = data<int32_t>(caps);
  const int32_t *start = data<int32_t>(starts), *stream = data<int32_t>(streams);
  int32_t* visited = data<int32_t>(out);
  for_groups(starts.numel(), [=](int64_t first, int count) {
    std::fill_n(visited + first * visits, count * visits, -1);
    std::vector<int32_t> rooms(count * types.count);
    Walker walkers[kGroup], *end = walkers;
    for (int64_t row = first; row < first + count; ++row) {
      if (graph.is_dead_end(start[row])) continue;
      int32_t* room = rooms.data() + (row - first) * types.count;
      std::copy_n(cap, types.count, room);
      const uint64_t own_key = draw(key, stream[row]);
      *end++ = {own_key, draw(own_key, 0), nullptr, room, visited + row * visits, start[row], start[row], visits};
    }
    for (int64_t move = 0; move < max_moves && end > walkers; ++move) {
      for (Walker* walker = walkers; walker < end; ++walker)
        walker->next = graph.choose(graph.is_dead_end(walker->node) ? walker->start : walker->node, walker->bits);
      // Masks stand in for branches on random values, which would be mispredicted half the time.
      for (Walker* walker = end - 1; walker >= walkers; --walker) {
        const int32_t node = *walker->next;
        walker->bits = draw(walker->key, move + 1);
        const int32_t restarts = -(static_cast<uint32_t>(walker->bits) < threshold);
        walker->node = graph.stand_at((walker->start & restarts) | (node & ~restarts));
        int32_t& room = walker->room[types.of(node)];
        const int32_t records = (node != walker->start) & (room > 0);
        *walker->visited = node | (records - 1);
        walker->visited += records, room -= records;
        if ((walker->wanted -= records) == 0) *walker = *--end;
      }
    }
  });
}

void most_visited(Tensor visited, Tensor bounds, Tensor columns, Tensor table) {
  const Types types(bounds);
  const int64_t visits = visited.size(1), width = table.size(1);
  const int32_t *all_visits = data<int32_t>(visited), *column = data<int32_t>(columns);
  int32_t* all_rows = data<int32_t>(table);
  parallel_for(0, visited.size(0), kGroup, [=](int64_t first, int64_t last) {
    NodeIndex index(visits);
    std::vector<int32_t> nodes(visits), counts(visits), ranked(visits), place(visits + 1), next(types.count);
    for (int64_t row = first; row < last; ++row) {
      index.clear();
      std::fill(counts.begin(), counts.end(), 0);
      int32_t most = 0;
      for (const int32_t *visit = all_visits + row * visits, *end = visit + visits; visit < end && *visit >= 0;
           ++visit) {
        const int32_t number = index.insert(*visit);
        nodes[number] = *visit;
        most = std::max(most, ++counts[number]);
      }
      // A counting sort, most visits first. It is stable, so equals stay in the order of their first visits.
      std::fill_n(place.begin(), most + 1, 0);
      for (int32_t at = 0; at < index.size(); ++at) ++place[most - counts[at] + 1];
      std::partial_sum(place.begin(), place.begin() + most, place.begin());
      for (int32_t at = 0; at < index.size(); ++at) ranked[place[most - counts[at]]++] = nodes[at];

      int32_t *out = all_rows + row * width, surplus;
      std::fill_n(out, width, -1);
      std::copy_n(column, types.count, next.begin());
      for (int32_t at = 0; at < index.size(); ++at) {
        const int type = types.of(ranked[at]);
        const int32_t slot = next[type]++;
        *(slot < column[type + 1] ? out + slot : &surplus) = ranked[at] - types.bounds[type];
      }
    }
  });
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(hetkern_cpu, m) {
  m.def("uniform_walks(Tensor indptr, Tensor indices, Tensor starts, int key, Tensor(a!) out) -> ()");
  m.def(
      "restart_walks(Tensor indptr, Tensor indices, Tensor bounds, Tensor caps, Tensor starts, Tensor streams, "
      "int max_moves, int threshold, int key, Tensor(a!) out) -> ()");
  m.def("most_visited(Tensor visited, Tensor bounds, Tensor columns, Tensor(a!) table) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(hetkern_cpu, CPU, m) {
  m.impl("uniform_walks", TORCH_BOX(&uniform_walks));
  m.impl("restart_walks", TORCH_BOX(&restart_walks));
  m.impl("most_visited", TORCH_BOX(&most_visited));
}

}  // namespace hetkern
