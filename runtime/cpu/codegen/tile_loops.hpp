#pragma once

#include <cstddef>
#include <functional>

#include "runtime/cpu/codegen/assembler.hpp"
#include "runtime/cpu/kernels.hpp"

namespace flashjit::detail::cpu {

/// Writes the loops over a tile: along the queries a vector at a time, and inside that the keys.
class TileLoops {
 public:
  /// `place` points to a TilePlace.
  TileLoops(const Term& place, int lanes)
      : assembler_(*place.assembler),
        lanes_(lanes),
        q_first_(member(Element::i32, place, offsetof(TilePlace, q_first))),
        kv_first_(member(Element::i32, place, offsetof(TilePlace, kv_first))),
        num_keys_(member(Element::i32, place, offsetof(TilePlace, num_keys))),
        num_columns_(member(Element::i32, place, offsetof(TilePlace, num_columns))) {}

  [[nodiscard]] Type floats() const { return {Element::f32, lanes_}; }

  void each_column(const std::function<void(const Term& column)>& body) const {
    assembler_.loop(resize(num_columns_, Element::i64), lanes_, body);
  }

  /// `cell` indexes a tile, and `kv` is the key's position.
  void each_key(const Term& column,
                const std::function<void(const Term& cell, const Term& kv)>& body) const {
    assembler_.loop(resize(num_keys_, Element::i64), 1, [&](const Term& key) {
      body(key * kTileStride + column, kv_first_ + resize(key, Element::i32));
    });
  }

  void each_cell(const std::function<void(const Term& cell)>& body) const {
    each_column([&](const Term& column) {
      each_key(column, [&](const Term& cell, const Term&) { body(cell); });
    });
  }

  /// The positions of the queries in the vector at `column`.
  [[nodiscard]] Term queries(const Term& column) const {
    return q_first_ + resize(column, Element::i32) + assembler_.lane_numbers(lanes_);
  }

 private:
  Assembler& assembler_;
  int lanes_;
  Term q_first_, kv_first_, num_keys_, num_columns_;
};

}  // namespace flashjit::detail::cpu
