// Meta-path neighbours: the twin of hetkern/ops/plain/metapath_neighbours.py, which says what it computes.
//
// A thread takes a few walkers from each of a group of seeds through the hops together, so that their cache misses
// overlap and their shuffles vectorise. It sends more only for the seeds that still lack neighbours.
#include <algorithm>
#include <vector>

#include "cpu/draws.h"
#include "cpu/node_index.h"

namespace hetkern {
namespace {

constexpr int kGroup = 8, kWave = 24, kWalkers = kGroup * kWave;

struct Hop {
  const int64_t* indptr;
  const int32_t* indices;
};

struct Walkers {
  uint64_t key[kWalkers];
  int32_t node[kWalkers];
  uint32_t rank[kWalkers];
  int count = 0;
};

void take_hop(const Hop& hop, Walkers& walkers) {
  int64_t first[kWalkers], degree[kWalkers], place[kWalkers];
  const int count = walkers.count;
  for (int lane = 0; lane < count; ++lane) {
    const int32_t node = walkers.node[lane];
    first[lane] = hop.indptr[std::max(node, 0)];
    degree[lane] = hop.indptr[node + 1] - first[lane];
  }
  for (int lane = 0; lane < count; ++lane) {
    // Exact for these sizes, and unlike integer division it vectorises.
    const int32_t choices = std::max<int32_t>(degree[lane], 1), rank = walkers.rank[lane];
    const int32_t laps = static_cast<double>(rank) / choices;
    place[lane] = rank - laps * choices;
    walkers.rank[lane] = laps;
    walkers.key[lane] = draw(walkers.key[lane], walkers.node[lane]);
  }
  shuffle(walkers.key, degree, place, count);
  for (int lane = 0; lane < count; ++lane)
    walkers.node[lane] = degree[lane] ? hop.indices[first[lane] + place[lane]] : -1;
}

struct Job {
  std::vector<Hop> hops;
  const int64_t* seeds;
  int32_t* out;
  int64_t fanout, walkers;
  bool self_loops;
  uint64_t key;
};

void sample_group(const Job& job, int64_t first, int count, std::vector<NodeIndex>& found) {
  const auto keep = [&](int row, int32_t node) {
    if (node >= 0 && found[row].size() < job.fanout)
      job.out[(first + row) * job.fanout + found[row].insert(node)] = node;
  };
  std::fill_n(job.out + first * job.fanout, count * job.fanout, -1);
  for (int row = 0; row < count; ++row) {
    found[row].clear();
    if (job.self_loops) keep(row, job.seeds[first + row]);
  }
  for (int64_t sent = 0; sent < job.walkers; sent += kWave) {
    Walkers walkers;
    int owner[kWalkers];
    for (int row = 0; row < count; ++row) {
      if (found[row].size() == job.fanout) continue;
      for (int64_t rank = sent; rank < std::min(sent + kWave, job.walkers); ++rank) {
        const int lane = walkers.count++;
        walkers.key[lane] = job.key, walkers.node[lane] = job.seeds[first + row], walkers.rank[lane] = rank;
        owner[lane] = row;
      }
    }
    if (walkers.count == 0) return;
    for (const Hop& hop : job.hops) take_hop(hop, walkers);
    for (int lane = 0; lane < walkers.count; ++lane) keep(owner[lane], walkers.node[lane]);
  }
}

void metapath_neighbours(std::vector<Tensor> indptrs, std::vector<Tensor> indices, Tensor seeds, int64_t walkers,
                         bool self_loops, int64_t key, Tensor out) {
  Job job{{}, data<int64_t>(seeds), data<int32_t>(out), out.size(1), walkers, self_loops, static_cast<uint64_t>(key)};
  for (size_t hop = 0; hop < indptrs.size(); ++hop)
    job.hops.push_back({data<int64_t>(indptrs[hop]), data<int32_t>(indices[hop])});
  parallel_for(0, seeds.numel(), 8 * kGroup, [&](int64_t first, int64_t last) {
    std::vector<NodeIndex> found(kGroup, NodeIndex(job.fanout));
    for (; first < last; first += kGroup) sample_group(job, first, std::min<int64_t>(kGroup, last - first), found);
  });
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(hetkern_cpu, m) {
  m.def(
      "metapath_neighbours(Tensor[] indptrs, Tensor[] indices, Tensor seeds, int walkers, bool self_loops, int key, "
      "Tensor(a!) out) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(hetkern_cpu, CPU, m) { m.impl("metapath_neighbours", TORCH_BOX(&metapath_neighbours)); }

}  // namespace hetkern
