#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "tests/support/device.hpp"
#include "tests/support/operands.hpp"

namespace flashjit::test {

struct Requests {
  std::int64_t heads = 1;
  std::int64_t kv_heads = 1;
  std::vector<int> lengths{};   ///< each request's before the append, left padding included
  std::vector<int> queries{1};  ///< for each request, or one number for all
  std::vector<int> fresh{};     ///< the rows to append, likewise; empty: no append
  std::int64_t capacity = -1;   ///< by default just enough, in whole pages
  std::int64_t page_size = 0;   ///< 0: contiguous. Pages are shuffled, and some are spare.
  std::vector<int> slots{};     ///< there is then one slot more than the highest needs
  std::vector<int> left_padding{};
  int rotated = 0;        ///< how many elements of a head the rotary embedding turns
  bool quantise = false;  ///< the new rows have q's type
  bool grouped = false;   ///< tensors are [batch, seq, KV head, head in its group, dim]
  bool fp32_out = false;
  int splits = 0;
  std::vector<int> ids{};  ///< what each request's data depends on; by default its index
};

/// Decoding on seeded normal data, which is the same wherever a request's rows lie. Results, the
/// workspace, unused rows of the cache and unused entries of the page table are poisoned.
/// Change the arrays, then call `verify`; failures are reported through doctest.
class Decoding : public Operands {
 public:
  Decoding(const Variant& variant, const Requests& requests, const Engine& engine = test::engine());

  /// Gives each query a list of `width` places; see `draw_list`.
  void draw_lists(std::int64_t groups, std::int64_t width, bool counted = false);

  /// Runs, and judges every result by the reference, which it returns.
  check::Reference verify();
  /// Poisons the outputs, uploads everything, launches and collects.
  void run();
  /// With a poisoned workspace of just the size that the call asks for; waits for the end.
  void launch(const DecodeArguments& arguments);
  [[nodiscard]] DecodeArguments arguments(Side side = Side::device) const;

  /// The outputs, and with an append the cache.
  [[nodiscard]] std::map<std::string, Array> results() const override;
  /// One request's part of out, followed by that of lse.
  [[nodiscard]] std::vector<double> result_of(int request) const;
  /// The [kv_heads, dim] of `k` or `v` at a row of a request, counted from its slot's start.
  [[nodiscard]] Array cached(const Array& cache, int request, std::int64_t row) const;
  /// A request's part of `q` or of the new rows, of which each request has `rows`; heads after
  /// rows.
  [[nodiscard]] Array rows_of(const Array& array, const std::vector<int>& rows, int request) const;

  const Requests requests;  ///< with its defaults filled in
  Array lengths, slots, left_padding, page_table;
  Array k_new, v_new, cu_seqlens_new, cos, sin;
  bool interleaved = true;
  bool advance_queries = true;
  std::optional<Shape> planned;  ///< by default the problem's own

 private:
  [[nodiscard]] Array integers(const std::vector<int>& values) const;
  [[nodiscard]] Array vectors(DType dtype, const std::vector<int>& rows, std::int64_t heads,
                              std::int64_t width, int stream) const;
  [[nodiscard]] Array make_cache(DType dtype, std::int64_t width, int stream) const;
  void make_page_table();
  void make_new_rows();
  void make_rotary_tables();
  [[nodiscard]] Shape planned_shape() const override;
  [[nodiscard]] std::map<std::string, Array> own_arrays() const override;

  std::int64_t entries_ = 0;  // slots or pages
};

}  // namespace flashjit::test
