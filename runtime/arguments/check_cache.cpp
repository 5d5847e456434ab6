#include "runtime/arguments/check_cache.hpp"

#include <algorithm>
#include <list>
#include <optional>
#include <tuple>
#include <vector>

#include "generator/analysis/interpreter.hpp"
#include "runtime/arguments/faults.hpp"
#include "support/fail.hpp"
#include "templates/common/index_rules.cuh"

namespace flashjit::detail {
namespace {

using fj::FaultKind;

void check_boundaries(FaultKind kind, const fj::Side& side, int num_sequences) {
  if (side.cu_seqlens == nullptr) return;
  for (int i = 0; i <= num_sequences; ++i) refuse(fj::boundary_fault(kind, side, i));
}

int rows_of(const fj::Side& side, int request) {
  return side.cu_seqlens == nullptr ? side.rows
                                    : side.cu_seqlens[request + 1] - side.cu_seqlens[request];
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

/// Rows [begin, end) of a slot or page, which a request appends to.
struct Write {
  int entry, begin, end, request;
};

/// Reads the call's index arrays, which lie in host memory.
class RequestChecker {
 public:
  RequestChecker(const Analysis& analysis, const DecodeCall& call, bool inputs_on_host)
      : analysis_(analysis), call_(call), cache_(call.cache), inputs_on_host_(inputs_on_host) {}

  std::vector<Write> run() && {
    check_sequences(call_.problem);
    check_boundaries(FaultKind::new_boundary, cache_.fresh, call_.problem.batch);
    for (int request = 0; request < call_.problem.batch; ++request) check(request);
    return std::move(writes_);
  }

 private:
  void check(int request) {
    const int fresh = rows_of(cache_.fresh, request);
    if (fj::is_padding_request(cache_, request, fresh)) return;
    refuse(fj::request_fault(cache_, request, fresh));
    const int length = cache_.lengths != nullptr ? cache_.lengths[request] : cache_.capacity;
    const int queries = rows_of(call_.problem.q, request);
    const int rotated =
        std::max(fresh, call_.rotary.advance_queries ? queries : std::min(queries, 1));
    if (call_.rotary.cos != nullptr && rotated > 0) {
      refuse(fj::position_fault(call_.rotary, request, length + rotated - 1));
    }
    if (cache_.page_table != nullptr) {
      check_pages(request, length, length + fresh);
    } else if (fresh > 0) {
      const int slot = cache_.slots != nullptr ? cache_.slots[request] : request;
      writes_.push_back({slot, length, length + fresh, request});
    }
  }

  /// The request has `length` rows before the append, and `end` after it.
  void check_pages(int request, int length, int end) {
    const fj::Side& q = call_.problem.q;
    const int q_start = q.cu_seqlens != nullptr ? q.cu_seqlens[request] : 0;
    const Sequence sequence{request, 0, rows_of(q, request), end, q_start, 0};
    const int* pages = cache_.page_table + request * cache_.page_table_stride;
    const int size = 1 << cache_.page_shift;
    for (int first = 0; first < end; first += size) {
      const int stop = std::min(first + size, end);
      const fj::Fault fault = fj::page_fault(cache_, request, first);
      if (stop > length) {
        refuse(fault);
        writes_.push_back(
            {pages[first / size], std::max(length - first, 0), stop - first, request});
      } else if (fault.kind != FaultKind::none && sequence.q_len > 0) {
        if (!sight_) sight_.emplace(analysis_, call_, inputs_on_host_);
        if (sight_->sees(sequence, {0, sequence.q_len - 1, first, stop - 1})) refuse(fault);
      }
    }
  }

  const Analysis& analysis_;
  const DecodeCall& call_;
  const fj::CacheIndex& cache_;
  bool inputs_on_host_;
  std::optional<Sight> sight_;  ///< made for the first page that is missing
  std::vector<Write> writes_;
};

void check_writes(std::vector<Write> writes, std::string_view entry_name) {
  std::ranges::sort(writes, {},
                    [](const Write& w) { return std::tuple{w.entry, w.begin, w.request}; });
  const auto clash = std::ranges::adjacent_find(
      writes, [](const Write& a, const Write& b) { return a.entry == b.entry && b.begin < a.end; });
  if (clash == writes.end()) return;
  fail("requests {} and {} both append to row {} of {} {}; expected a row of its own for each",
       clash[0].request, clash[1].request, clash[1].begin, entry_name, clash->entry);
}

}  // namespace

void check_sequences(const fj::Problem& problem) {
  check_boundaries(FaultKind::query_boundary, problem.q, problem.batch);
  check_boundaries(FaultKind::key_boundary, problem.kv, problem.batch);
}

void check_requests(const Analysis& analysis, const DecodeCall& call) {
  RequestChecker(analysis, call, true).run();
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
  cache.page_table_stride = cache.capacity >> cache.page_shift;
  download(cache.page_table, cache.page_table_stride, requests, call.cache.page_table_stride);
  check_writes(RequestChecker(analysis, copy, device.kind() == DeviceKind::cpu).run(),
               cache.page_table != nullptr ? "page" : "slot");
}

}  // namespace flashjit::detail
