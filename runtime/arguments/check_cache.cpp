#include "runtime/arguments/check_cache.hpp"

#include <algorithm>
#include <list>
#include <optional>
#include <vector>

#include "generator/analysis/interpreter.hpp"
#include "runtime/arguments/faults.hpp"
#include "support/fail.hpp"
#include "templates/common/block_lists.cuh"
#include "templates/common/index_rules.cuh"

namespace flashjit::detail {
namespace {

using fj::FaultKind;

void check_boundaries(FaultKind kind, const fj::Side& side, int num_sequences) {
  if (side.cu_seqlens == nullptr) return;
  for (int i = 0; i <= num_sequences; ++i) refuse(fj::boundary_fault(kind, side, i));
}

/// Calls `listed(row, block)` for each entry that is no padding, once it is checked.
template <class Listed>
void check_lists(const fj::Problem& problem, int sequence, int keys, const Listed& listed) {
  const fj::Interval queries = fj::rows_of_request(problem.q, sequence);
  const int q_block = problem.lists.q_block;
  for (int row = queries.min / q_block; !queries.empty() && row <= queries.max / q_block; ++row) {
    const int limit = fj::index_limit(problem, row, queries, keys);
    for (int group = 0; group < problem.lists.groups; ++group) {
      const fj::ListRow list = fj::list_row(problem, sequence, group, row, refuse);
      for (int i = 0; i < list.size; ++i) {
        refuse(fj::index_fault(sequence, row, list[i].number, limit));
        if (list[i].number >= 0) listed(row, list[i].number);
      }
    }
  }
}

void check_boundaries(const fj::Problem& problem) {
  check_boundaries(FaultKind::query_boundary, problem.q, problem.batch);
  check_boundaries(FaultKind::key_boundary, problem.kv, problem.batch);
}

/// Tells whether the mask leaves a pair of a box visible to any head.
class Sight {
 public:
  Sight(const Analysis& analysis, const DecodeCall& call, bool inputs_on_host)
      : bindings_(call.bindings),
        classifier_(analysis, &call.bindings),
        heads_(depends_on(analysis.variant.mask(), Variable::head) ? call.problem.heads : 1) {
    const Expr mask = analysis.variant.mask();
    if (inputs_on_host || !depends_on(mask, kUsesInput))
      mask_.emplace(analysis, std::span(&mask, 1));
  }

  bool sees(const Sequence& sequence, const Box& box) {
    if (classifier_.classify(sequence, box) == Verdict::empty) return false;
    if (!mask_) return true;
    Environment at{.bindings = &bindings_, .sequence = sequence};
    for (at.sequence.head = 0; at.sequence.head < heads_; ++at.sequence.head) {
      for (at.q = box.q_first; at.q <= box.q_last; ++at.q) {
        for (at.kv = box.kv_first; at.kv <= box.kv_last; ++at.kv) {
          if (mask_->run(at)[0].integer != 0) return true;
        }
      }
    }
    return false;
  }

 private:
  const Bindings& bindings_;
  ConservativeClassifier classifier_;
  int heads_;
  std::optional<Interpreter> mask_;  ///< absent if its inputs are out of reach
};

/// Reads the call's index arrays, which lie in host memory.
class RequestChecker {
 public:
  RequestChecker(const Analysis& analysis, const DecodeCall& call, bool inputs_on_host)
      : analysis_(analysis), call_(call), cache_(call.cache), inputs_on_host_(inputs_on_host) {}

  void run() {
    check_boundaries(call_.problem);
    check_boundaries(FaultKind::new_boundary, cache_.fresh, call_.problem.batch);
    for (int request = 0; request < call_.problem.batch; ++request) check(request);
    check_overlaps();
  }

  /// After `run`. The call itself allows this, as its appends come first; but it is also what a
  /// shared page that was not copied looks like.
  void check_readers() {
    for (int request = 0; request < call_.problem.batch; ++request) {
      if (fj::is_padding_request(cache_, request)) continue;
      const fj::Interval old{fj::cached_rows(cache_, request).min,
                             fj::length_before_append(cache_, request) - 1};
      for_each_entry(old, [&](int origin, fj::Interval rows) {
        const int entry = fj::entry_of(cache_, request, rows.min);
        if (entry < 0) return;
        for (const auto& run : std::ranges::equal_range(runs_, entry, {}, &fj::AppendRun::entry)) {
          const fj::Interval both =
              rows & fj::Interval{origin + run.rows.min, origin + run.rows.max};
          if (both.empty() || !sees(request, both)) continue;
          int row = both.min;
          while (row < both.max && !sees(request, {row, row})) ++row;
          fail(
              "request {0} appends to row {1} of {2} {3}, which request {4} reads; expected a {2} "
              "of its own for a request that appends",
              run.request, row - origin, cache_.page_table != nullptr ? "page" : "slot", entry,
              request);
        }
      });
    }
  }

 private:
  void check(int request) {
    if (fj::is_padding_request(cache_, request)) return;
    refuse(fj::request_fault(cache_, request));
    const int fresh = fj::rows_to_append(cache_, request);
    const int length = fj::length_before_append(cache_, request);
    const fj::Interval queries = fj::rows_of_request(call_.problem.q, request);
    const int rotated = std::max(
        fresh, call_.rotary.advance_queries ? queries.size() : std::min(queries.size(), 1));
    if (call_.rotary.cos != nullptr && rotated > 0) {
      refuse(fj::position_fault(call_.rotary, request, length + rotated - 1));
    }
    const fj::Interval keys = fj::cached_rows(cache_, request);
    const bool is_paged = cache_.page_table != nullptr;
    const bool gathers = analysis_.gathers_keys();
    if (is_paged) {
      for_each_entry({std::min(keys.min, length), keys.max}, [&](int, fj::Interval rows) {
        const fj::Fault fault = fj::page_fault(cache_, request, rows.min);
        if (fault.kind == FaultKind::none) return;
        if (rows.max >= length || (!gathers && sees(request, rows))) refuse(fault);
      });
    }
    if (!gathers) return;
    check_lists(call_.problem, request, keys.size(), [&](int query, int block) {
      const int size = call_.problem.lists.kv_block;
      const int end = std::min(keys.min + (block + 1) * size, keys.max + 1);
      for (int row = keys.min + block * size; is_paged && row < end; ++row) {
        const fj::Fault fault = fj::page_fault(cache_, request, row);
        if (fault.kind != FaultKind::none && sees(request, {row, row}, {query, query}))
          refuse(fault);
      }
    });
  }

  /// Cuts some of a request's rows at its pages, and calls visit(the page's first row, its share).
  template <class Visit>
  void for_each_entry(fj::Interval rows, const Visit& visit) const {
    if (rows.empty()) return;
    const int size = fj::rows_in_entry(cache_);
    for (int origin = rows.min / size * size; origin <= rows.max; origin += size)
      visit(origin, rows & fj::Interval{origin, origin + size - 1});
  }

  /// Whether a query sees any of these rows, which lie behind the request's left padding.
  bool sees(int request, fj::Interval rows) {
    return sees(request, rows, fj::rows_of_request(call_.problem.q, request));
  }

  /// The same for some of the request's rows of q.
  bool sees(int request, fj::Interval rows, fj::Interval some) {
    if (some.empty()) return false;
    const fj::Interval queries = fj::rows_of_request(call_.problem.q, request);
    const fj::Interval keys = fj::cached_rows(cache_, request);
    if (!sight_) sight_.emplace(analysis_, call_, inputs_on_host_);
    return sight_->sees(
        {request, 0, queries.size(), keys.size(), queries.min, 0},
        {some.min - queries.min, some.max - queries.min, rows.min - keys.min, rows.max - keys.min});
  }

  void check_overlaps() {
    runs_.resize(fj::count_runs(cache_, call_.problem.batch));
    for (int i = 0; i < std::ssize(runs_); ++i)
      runs_[i] = fj::append_run(cache_, call_.problem.batch, i);
    std::ranges::sort(runs_, {},
                      [](const auto& run) { return std::pair{run.entry, run.rows.min}; });
    for (std::size_t i = 1; i < runs_.size(); ++i)
      refuse(fj::overlap_fault(cache_, runs_[i - 1], runs_[i]));
  }

  const Analysis& analysis_;
  const DecodeCall& call_;
  const fj::CacheIndex& cache_;
  bool inputs_on_host_;
  std::optional<Sight> sight_;       ///< made on first need
  std::vector<fj::AppendRun> runs_;  ///< sorted
};

}  // namespace

void check_sequences(const fj::Problem& problem) {
  check_boundaries(problem);
  if (problem.lists.q_block == 0) return;
  for (int sequence = 0; sequence < problem.batch; ++sequence) {
    check_lists(problem, sequence, fj::rows_of_request(problem.kv, sequence).size(),
                [](int, int) {});
  }
}

void check_requests(const Analysis& analysis, const DecodeCall& call) {
  RequestChecker(analysis, call, true).run();
}

void check_slots(const SlotAppendCall& call) {
  std::vector<std::pair<int, int>> tokens;  // by slot
  for (int token = 0; token < call.mapping.tokens; ++token) {
    const int slot = call.mapping.slot_of(token);
    refuse(call.mapping.fault_of(token, slot));
    if (slot >= 0 && !call.allows_repeats) tokens.emplace_back(slot, token);
  }
  std::ranges::sort(tokens);
  const auto found = std::ranges::adjacent_find(tokens, {}, &std::pair<int, int>::first);
  if (found != tokens.end())
    refuse({FaultKind::repeated_slot, found[0].second, found[1].second, found->first});
}

void check_cache(Device& device, const Analysis& analysis, const DecodeCall& call) {
  DecodeCall copy = call;
  fj::CacheIndex& cache = copy.cache;
  std::list<std::vector<int>> arrays;
  const auto download = [&](const int*& array, std::size_t width, int rows = 1,
                            fj::i64 stride = 0) {
    if (array == nullptr || width * rows == 0) return;
    int* const host = arrays.emplace_back(width * rows).data();
    for (int row = 0; row < rows; ++row) {
      device.download(host + row * width, array + row * stride, width * sizeof(int));
    }
    array = host;
  };
  const int requests = call.problem.batch;
  download(copy.problem.q.cu_seqlens, requests + 1);
  download(cache.fresh.cu_seqlens, requests + 1);
  download(cache.lengths, requests);
  download(cache.slots, requests);
  download(cache.left_padding, requests);
  cache.page_table_stride = cache.page_rows.quotient(cache.capacity);
  download(cache.page_table, cache.page_table_stride, requests, call.cache.page_table_stride);
  fj::BlockLists& lists = copy.problem.lists;
  const auto download_lists = [&](fj::ListView& view, int width) {
    if (view.data == nullptr || width == 0 || lists.entries == 0 || call.problem.q.rows == 0)
      return;
    download(view.data, (lists.entries - 1) * view.batch_stride +
                            (lists.groups - 1) * view.group_stride +
                            (call.problem.q.rows - 1) * view.row_stride + width);
  };
  download_lists(lists.cut.indices, lists.cut.width);
  download_lists(lists.cut.counts, 1);
  RequestChecker checker(analysis, copy, device.kind() == DeviceKind::cpu);
  checker.run();
  checker.check_readers();
}

}  // namespace flashjit::detail
