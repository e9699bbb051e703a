// Random numbers from a key and a counter: the twin of hetkern/ops/plain/draws.py, which explains them.
#pragma once

#include <algorithm>

#include "cpu/common.h"

namespace hetkern {

constexpr int kShuffleRounds = 8;

HETKERN_INLINE uint64_t mix(uint64_t bits) {
  bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
  return bits ^ bits >> 31;
}

HETKERN_INLINE uint64_t draw(uint64_t key, uint64_t n) { return mix((n + 1) * 0x9E3779B97F4A7C15 + key); }

HETKERN_INLINE int64_t below(uint64_t bits, uint32_t count) { return (bits >> 32) * count >> 32; }

// Sends each rank through the permutation of [0, count) that its key chooses. The inner loop vectorises.
HETKERN_INLINE void shuffle(const uint64_t* key, const int64_t* count, int64_t* rank, int lanes) {
  for (int turn = 0; turn <= kShuffleRounds; ++turn) {
    for (int lane = 0; lane < lanes; ++lane) {
      const uint64_t bits = draw(key[lane], turn);
      int64_t partner = below(bits, count[lane]) - rank[lane];
      partner += partner < 0 ? count[lane] : 0;
      const bool swaps = static_cast<int64_t>(draw(bits, std::max(rank[lane], partner))) < 0;
      rank[lane] = swaps || turn == kShuffleRounds ? partner : rank[lane];
    }
  }
}

}  // namespace hetkern
