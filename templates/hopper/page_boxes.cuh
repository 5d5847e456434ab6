// How a tile of a cache is cut into boxes for TMA, each of which lies within one page.
#pragma once

#include "common/arithmetic.cuh"
#include "hopper/parameters.cuh"

namespace fj {

struct PageBox {
  int first;  // in the tile; beyond it for a number after the last box's
  int rows;
  bool is_one_row = false;  // and so takes the map for that
};

// Where pages end at multiples of a box.
template <int TileRows>
struct EvenBoxes {
  int box_rows;

  FJ_DEVICE PageBox operator[](int i) const { return {i * box_rows, box_rows}; }
  FJ_DEVICE static int copied_rows() { return TileRows; }
};

// Elsewhere, as behind left padding. Boxes cover a page's share of the tile from its first row on,
// and the last steps back to end with it. A share that is less than a box comes a row at a time.
template <int TileRows>
class UnevenBoxes {
 public:
  FJ_DEVICE static bool are_needed(const HopperForward& p, int first_row) {
    const CacheIndex& cache = p.walk.cache;
    return cache.page_table != nullptr &&
           ((first_row | cache.page_rows.value()) & (p.box_rows - 1)) != 0;
  }

  FJ_DEVICE UnevenBoxes(const HopperForward& p, int first_row)
      : p_(p),
        head_(least(page() - row_in_entry(p.walk.cache, first_row), TileRows)),
        whole_pages_(p.walk.cache.page_rows.quotient(TileRows - head_)) {}

  FJ_DEVICE PageBox operator[](int i) const {
    int begin = 0;
    int size = head_;
    const int in_head = head_ < p_.box_rows ? head_ : copied(head_) >> lowest_bit(p_.box_rows);
    if (i >= in_head) {
      const int pages = least(p_.boxes_in_page.quotient(i - in_head), whole_pages_);
      i -= in_head + pages * p_.boxes_in_page.value();
      begin = head_ + pages * page();
      size = least(page(), TileRows - begin);
    }
    const int rows = size < p_.box_rows ? 1 : p_.box_rows;
    return {i * rows < size ? begin + least(i * rows, size - rows) : TileRows, rows, rows == 1};
  }

  // Rows that two boxes share count twice.
  FJ_DEVICE int copied_rows() const {
    return copied(head_) + whole_pages_ * copied(page()) +
           copied(TileRows - head_ - whole_pages_ * page());
  }

 private:
  FJ_DEVICE int page() const { return p_.walk.cache.page_rows.value(); }
  FJ_DEVICE int copied(int share) const {
    return share < p_.box_rows ? share : (share + p_.box_rows - 1) & -p_.box_rows;
  }

  const HopperForward& p_;
  int head_;  // the first page's share
  int whole_pages_;
};

}  // namespace fj
