#include "runtime/check_cache.hpp"

#include <algorithm>
#include <tuple>
#include <vector>

#include "generator/analysis/interpreter.hpp"
#include "support/fail.hpp"

namespace flashjit::detail {
namespace {

/// Rows [begin, end) of a slot or page, which a request appends to.
struct Write {
  int entry, begin, end, request;
};

/// A request's rows, counted from the start of its slot or first page.
struct Request {
  int number;
  int first;   ///< after the left padding
  int length;  ///< before the append
  int end;
  Sequence sequence;
};

class CacheChecker {
 public:
  CacheChecker(Device& device, const Analysis& analysis, const DecodeCall& call)
      : device_(device),
        call_(call),
        cache_(call.cache),
        classifier_(analysis, &call.bindings),
        queries_(download_boundaries("cu_seqlens_q", call.problem.q)),
        fresh_(download_boundaries("cu_seqlens_new", cache_.fresh)),
        lengths_(download(cache_.lengths, call.problem.batch)),
        slots_(download(cache_.slots, call.problem.batch)),
        padding_(download(cache_.left_padding, call.problem.batch)) {}

  void run() {
    for (int number = 0; number < call_.problem.batch; ++number) {
      const Request request = checked_request(number);
      if (call_.rotary.cos != nullptr) check_positions(request);
      if (cache_.page_table != nullptr) {
        check_pages(request);
      } else {
        check_slot(request);
      }
    }
    check_writes();
  }

 private:
  /// Empty if there is no such array.
  std::vector<int> download(const int* array, int count) const {
    std::vector<int> values(array != nullptr ? count : 0);
    if (!values.empty()) device_.download(values.data(), array, values.size() * sizeof(int));
    return values;
  }

  [[nodiscard]] std::vector<int> download_boundaries(std::string_view name, fj::Side side) const {
    std::vector<int> values = download(side.cu_seqlens, call_.problem.batch + 1);
    if (!values.empty()) side.cu_seqlens = values.data();
    check_boundaries(name, side, call_.problem.batch);
    return values;
  }

  [[nodiscard]] Request checked_request(int number) const {
    const auto count = [&](const std::vector<int>& starts, const fj::Side& side) {
      return starts.empty() ? side.rows : starts[number + 1] - starts[number];
    };
    const int length = lengths_.empty() ? cache_.capacity : lengths_[number];
    if (length < 0 || length > cache_.capacity) {
      fail("request {}: cache.lengths is {}; expected from 0 to the capacity, {}", number, length,
           cache_.capacity);
    }
    const int end = length + count(fresh_, cache_.fresh);
    if (end > cache_.capacity) {
      fail("request {}: {} new rows do not fit after cache.lengths, {}; the capacity is {}", number,
           end - length, length, cache_.capacity);
    }
    const int first = padding_.empty() ? 0 : padding_[number];
    if (first < 0 || first > end) {
      fail("request {}: cache.left_padding is {}; expected from 0 to {}, where its rows end",
           number, first, end);
    }
    const int q_start = queries_.empty() ? 0 : queries_[number];
    return {number, first, length, end,
            Sequence{number, 0, count(queries_, call_.problem.q), end - first, q_start, 0}};
  }

  void check_positions(const Request& request) const {
    const int queries = request.sequence.q_len;
    const int rows = std::max(request.end - request.length,
                              call_.rotary.advance_queries ? queries : std::min(queries, 1));
    if (rows > 0 && request.length + rows > call_.rotary.positions) {
      fail("request {}: it reaches the rotary position {}; the tables have {} positions",
           request.number, request.length + rows - 1, call_.rotary.positions);
    }
  }

  /// Notes the append to rows [begin, end) of a request, which lie in `entry`. False if that is
  /// outside the cache although they are written, or the mask may leave one of them visible.
  bool admit(const Request& request, int entry, int begin, int end) {
    const bool written = end > request.length;
    if (entry >= 0 && entry < cache_.entries) {
      if (written) {
        writes_.push_back(
            {entry, std::max(request.length - begin, 0), end - begin, request.number});
      }
      return true;
    }
    const Box box{0, request.sequence.q_len - 1, std::max(begin - request.first, 0),
                  end - request.first - 1};
    return !written && (box.q_last < 0 || box.kv_last < 0 ||
                        classifier_.classify(request.sequence, box) == Verdict::empty);
  }

  void check_slot(const Request& request) {
    const int slot = slots_.empty() ? request.number : slots_[request.number];
    if (!admit(request, slot, 0, request.end)) {
      fail("request {}: cache.slots is {}; the cache has {} slots", request.number, slot,
           cache_.entries);
    }
  }

  void check_pages(const Request& request) {
    const int size = 1 << cache_.page_shift;
    const std::vector<int> pages =
        download(cache_.page_table + request.number * cache_.page_table_stride,
                 (request.end + size - 1) / size);
    for (int i = 0; i < std::ssize(pages); ++i) {
      if (!admit(request, pages[i], i * size, std::min((i + 1) * size, request.end))) {
        fail("request {0}: cache.page_table[{0}][{1}] is {2}; the cache has {3} pages",
             request.number, i, pages[i], cache_.entries);
      }
    }
  }

  void check_writes() {
    std::ranges::sort(writes_, {},
                      [](const Write& w) { return std::tuple{w.entry, w.begin, w.request}; });
    const auto clash = std::ranges::adjacent_find(writes_, [](const Write& a, const Write& b) {
      return a.entry == b.entry && b.begin < a.end;
    });
    if (clash == writes_.end()) return;
    fail("requests {} and {} both append to row {} of {} {}; expected a row of its own for each",
         clash[0].request, clash[1].request, clash[1].begin,
         cache_.page_table != nullptr ? "page" : "slot", clash->entry);
  }

  Device& device_;
  const DecodeCall& call_;
  const fj::CacheIndex& cache_;
  ConservativeClassifier classifier_;
  std::vector<int> queries_, fresh_, lengths_, slots_, padding_;
  std::vector<Write> writes_;
};

}  // namespace

void check_boundaries(std::string_view name, const fj::Side& side, int num_sequences) {
  if (side.cu_seqlens == nullptr) return;
  int previous = 0;
  for (int i = 0; i <= num_sequences; ++i) {
    const int token = side.cu_seqlens[i];
    if (token < previous) {
      fail(
          "{}[{}] is {}; it must be at least {}, since the offsets start from 0 or above and never "
          "decrease",
          name, i, token, previous);
    }
    if (token > side.total) {
      fail("{}[{}] is {}; it must be at most {}, the number of tokens", name, i, token, side.total);
    }
    previous = token;
  }
}

void check_cache(Device& device, const Analysis& analysis, const DecodeCall& call) {
  CacheChecker(device, analysis, call).run();
}

}  // namespace flashjit::detail
