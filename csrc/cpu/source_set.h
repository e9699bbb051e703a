// The union of some middle nodes' sources, which grows and shrinks as a stack does.
#pragma once

#include <algorithm>
#include <memory>
#include <vector>

#include "cpu/common.h"

namespace hetkern {

inline uint64_t bit_of(int32_t source) { return uint64_t{1} << (source & 63); }

// Each middle node's sources. A list with a source for every 64 nodes also gets a bitmap, which is faster to merge
// and at most twice its size.
struct SourceLists {
  const int64_t* ptr;
  const int32_t* sources;
  int64_t words;
  int64_t most;  // no union is larger
  std::vector<int64_t> bitmap_at;
  std::vector<uint64_t> bitmaps;

  SourceLists(const int64_t* ptr, const int32_t* sources, int64_t middles, int64_t num_src)
      : ptr(ptr), sources(sources), words(num_src / 64 + 1), most(std::min(num_src, ptr[middles])), bitmap_at(middles) {
    int64_t total = 0;
    for (int64_t m = 0; m < middles; ++m)
      if (has_bitmap(m)) bitmap_at[m] = total, total += words;
    if (!total) return;
    bitmaps.resize(total);
    parallel_for(0, middles, 1 + middles * (1 << 16) / total, [&](int64_t first, int64_t last) {
      for (int64_t m = first; m < last; ++m)
        if (has_bitmap(m)) set_bits(m, bitmaps.data() + bitmap_at[m]);
    });
  }

  bool has_bitmap(int32_t m) const { return ptr[m + 1] - ptr[m] >= words; }

  void set_bits(int32_t m, uint64_t* bitmap) const {
    for (int64_t at = ptr[m], end = ptr[m + 1]; at < end; ++at) bitmap[sources[at] >> 6] |= bit_of(sources[at]);
  }
};

class SourceSet {
 public:
  explicit SourceSet(const SourceLists& lists)
      : lists_(lists),
        held_(lists.words),
        merged_(lists.bitmaps.empty() ? 0 : lists.words),
        stack_(new int32_t[lists.most + 1]) {}

  // The sources in the order that they were added, each once.
  const int32_t* sources() const { return stack_.get(); }
  int64_t size() const { return size_; }

  void add(const int32_t* first_middle, const int32_t* last_middle) {
    bool any_bitmap = false;
    for (const int32_t* m = first_middle; m < last_middle; ++m) {
      __builtin_prefetch(lists_.sources + lists_.ptr[*m]);
      any_bitmap |= lists_.has_bitmap(*m);
    }
    any_bitmap ? add_by_bitmap(first_middle, last_middle) : add_one_by_one(first_middle, last_middle);
  }

  void shrink_to(int64_t size) {
    uint64_t* held = held_.data();
    for (const int32_t *at = sources() + size, *end = sources() + size_; at < end; ++at) held[*at >> 6] ^= bit_of(*at);
    size_ = size;
  }

 private:
  void add_one_by_one(const int32_t* m, const int32_t* last_middle) {
    uint64_t* held = held_.data();
    int32_t* top = stack_.get() + size_;
    for (; m < last_middle; ++m)
      for (const int32_t *at = lists_.sources + lists_.ptr[*m], *end = lists_.sources + lists_.ptr[*m + 1]; at < end;) {
        const int32_t source = *at++;
        const uint64_t word = held[source >> 6];
        held[source >> 6] = word | bit_of(source);
        *top = source;  // always written and only then kept: a branch here is mispredicted too often
        top += !(word & bit_of(source));
      }
    size_ = top - stack_.get();
  }

  void add_by_bitmap(const int32_t* m, const int32_t* last_middle) {
    const int64_t words = lists_.words;
    uint64_t *held = held_.data(), *merged = merged_.data();
    std::copy_n(held, words, merged);
    for (; m < last_middle; ++m) {
      if (!lists_.has_bitmap(*m)) {
        lists_.set_bits(*m, merged);
        continue;
      }
      const uint64_t* bitmap = lists_.bitmaps.data() + lists_.bitmap_at[*m];
      for (int64_t word = 0; word < words; ++word) merged[word] |= bitmap[word];
    }
    int32_t* top = stack_.get() + size_;
    for (int64_t word = 0; word < words; ++word)
      for (uint64_t added = merged[word] ^ held[word]; added; added &= added - 1)
        *top++ = 64 * word + __builtin_ctzll(added);
    size_ = top - stack_.get();
    held_.swap(merged_);
  }

  const SourceLists& lists_;
  std::vector<uint64_t> held_, merged_;
  std::unique_ptr<int32_t[]> stack_;
  int64_t size_ = 0;
};

}  // namespace hetkern
