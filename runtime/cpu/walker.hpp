#pragma once

#include <array>
#include <cstdint>

#include "runtime/cpu/listed_keys.hpp"
#include "runtime/cpu/program.hpp"
#include "runtime/cpu/sequences.hpp"
#include "runtime/cpu/workspace.hpp"

namespace flashjit::detail::cpu {

/// The `keep` of a product that is simply added.
inline constexpr std::array<float, kMaxWidth> kKeepAll = [] {
  std::array<float, kMaxWidth> ones{};
  ones.fill(1);
  return ones;
}();

/// A tile in which some score may be visible.
struct Tile {
  int number;  ///< of its queries' tile within the block
  Extent queries;
  Extent keys;
  TilePlace place;
  bool partial;
  Matrix k, v;  ///< its keys and values in fp32
};

class TileVisitor {
 public:
  virtual ~TileVisitor() = default;
  virtual void visit(const Tile& tile) = 0;
};

/// How a call's keys and values lie, if not as plain rows.
struct KeyLayout {
  const fj::CacheIndex* cache = nullptr;
  Index v_column_stride = 1;
};

/// Takes one thread through the tiles that the mask leaves, in the same way for every pass.
class TileWalker {
 public:
  struct Scratch {
    Scratch(const Program& program, Arena& arena);
    Matrix k, v;
    Matrix staging;  ///< for a tile's rows on their way into or out of columns
    std::int32_t* visible;
  };

  template <class Call>
  TileWalker(const Program& program, const Call& call, const Scratch& scratch,
             KeyLayout layout = {})
      : program_(program),
        problem_(call.problem),
        bindings_(call.bindings),
        k_(call.k),
        v_(call.v),
        layout_(layout),
        scratch_(scratch),
        classifier_(program.classifier) {}

  /// Comes before the other calls. `head` is a query head of the call.
  void start(const CallSequence& sequence, int head);
  /// `queries` are at most kBlockQueries positions. Keys outside the band are never read.
  void walk(Extent queries, Extent keys, TileVisitor& visitor);

  /// The queries that the band does not rule out.
  [[nodiscard]] Extent banded_queries() const;
  [[nodiscard]] int kv_head() const { return head_ / (problem_.heads / problem_.kv_heads); }
  [[nodiscard]] RowIndex query_row(int position) const;

  /// Reads the rows of `queries` into `rows` and, transposed, into `columns`. Those outside the
  /// band, which may be padding, become zeros.
  void read_queries(const fj::Rows& tensor, Extent queries, int width, Matrix rows,
                    float* columns) const;
  /// The other way; the result is valid until the staging matrix is next used.
  [[nodiscard]] Matrix to_rows(const float* columns, Extent queries, int width) const;

  /// scores = alpha * rows . columns, where `rows` are the tile's keys or values.
  void product(const Tile& tile, Matrix rows, const float* columns, int width, float alpha,
               float* scores) const;
  /// columns = keep * columns + alpha * transposed(rows) . weights
  void accumulate(const Tile& tile, Matrix rows, const float* weights, int width, float alpha,
                  const float* keep, float* columns) const;
  void mask(const Tile& tile, float* scores) const;
  /// Does nothing without dropout.
  void drop(const Tile& tile, float* weights) const;

 private:
  [[nodiscard]] int columns_for(Extent queries) const;
  [[nodiscard]] Extent banded_keys(Extent queries, Extent keys) const;
  Verdict classify(Extent queries, Extent keys, Extent whole_tile);
  bool evaluate_mask(const TilePlace& place);
  void fetch(Extent keys) const;
  void walk_key_tile(Extent queries, Extent keys, Extent whole_tile, TileVisitor& visitor);
  void walk_lists(Extent queries, Extent keys, TileVisitor& visitor);
  void walk_own_lists(int number, Extent queries, Extent keys, TileVisitor& visitor);
  /// `listers(key)` has a bit for each query that lists that key of the tile. With lists of blocks
  /// those are all, unless a packed call's tile has two lists.
  template <class Listers>
  void visit_listed(Tile tile, const Listers& listers, bool is_full, TileVisitor& visitor);

  const Program& program_;
  const fj::Problem& problem_;
  const Bindings& bindings_;
  const fj::Rows& k_;
  const fj::Rows& v_;
  KeyLayout layout_;
  Scratch scratch_;
  TileClassifier classifier_;
  Sequence classified_{-1};
  CallSequence sequence_{};
  int head_ = 0;
  Sequence globals_;
  DropoutKeys dropout_{};
  ListedKeys listed_;
};

}  // namespace flashjit::detail::cpu
