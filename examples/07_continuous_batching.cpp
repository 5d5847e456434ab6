// A server's loop over a paged cache. Requests join and leave at any step, and one call serves
// chunks of prompts beside single tokens. Every query is zero and token t of request r has the
// value r + t, so its output is r + t / 2.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <deque>
#include <numeric>

#include "array.hpp"

namespace {

using namespace flashjit;

constexpr int kHeads = 8, kKvHeads = 2, kDim = 64;
constexpr int kPages = 16, kPageRows = 24, kPagesEach = 6;
constexpr int kMostRequests = 4, kMostTokens = 64;  // in a step

struct Request {
  int id;
  int prompt;
  int total;       // with the tokens to be generated
  int length = 0;  // in the cache
  std::vector<int> pages{};
};

/// A step, padded to the greatest size, so that a CUDA graph could replay its calls.
struct Batch {
  std::vector<double> cu_seqlens_q{0}, lengths, page_table, slot_mapping;
  std::vector<double> values, expected;  // for each token
};

class Scheduler {
 public:
  explicit Scheduler(std::deque<Request> requests) : waiting_(std::move(requests)) {
    std::iota(free_pages_.begin(), free_pages_.end(), 0);
  }

  [[nodiscard]] bool is_done() const { return waiting_.empty() && running_.empty(); }

  Batch next() {
    admit();
    Batch batch;
    for (Request& request : running_) add(request, batch);
    // What only pads the batch has no query, the length 0 and no slot.
    batch.cu_seqlens_q.resize(kMostRequests + 1, batch.cu_seqlens_q.back());
    batch.lengths.resize(kMostRequests, 0);
    batch.page_table.resize(std::size_t{kMostRequests} * kPagesEach, -1);
    batch.slot_mapping.resize(kMostTokens, -1);
    std::erase_if(running_, [&](const Request& request) {
      if (request.length < request.total) return false;
      // Nothing past a length is read, so a page needs no clearing for its next owner.
      free_pages_.insert(free_pages_.end(), request.pages.begin(), request.pages.end());
      return true;
    });
    return batch;
  }

 private:
  void admit() {
    while (!waiting_.empty() && running_.size() < kMostRequests) {
      const int needed = (waiting_.front().total + kPageRows - 1) / kPageRows;
      if (needed > std::ssize(free_pages_)) return;
      running_.push_back(waiting_.front());
      waiting_.pop_front();
      running_.back().pages.assign(free_pages_.end() - needed, free_pages_.end());
      free_pages_.resize(free_pages_.size() - needed);
    }
  }

  /// As much of the prompt as there is room for, or else one token.
  static void add(Request& request, Batch& batch) {
    const int room = kMostTokens - static_cast<int>(batch.values.size());
    const int end = request.length + std::min(std::max(request.prompt - request.length, 1), room);
    for (int& t = request.length; t < end; ++t) {
      batch.slot_mapping.push_back(request.pages[t / kPageRows] * kPageRows + t % kPageRows);
      batch.values.push_back(request.id + t);
      batch.expected.push_back(request.id + t / 2.0);
    }
    batch.cu_seqlens_q.push_back(static_cast<double>(batch.values.size()));
    batch.lengths.push_back(request.length);
    batch.page_table.insert(batch.page_table.end(), request.pages.begin(), request.pages.end());
    batch.page_table.resize(batch.lengths.size() * kPagesEach, -1);
  }

  std::deque<Request> waiting_;
  std::vector<Request> running_;
  std::vector<int> free_pages_ = std::vector<int>(kPages);
};

/// Each token's number, for all its heads and elements.
std::vector<double> vectors_of(const std::vector<double>& numbers, std::size_t size) {
  std::vector<double> vectors;
  for (const double number : numbers) vectors.insert(vectors.end(), size, number);
  vectors.resize(kMostTokens * size, 0);
  return vectors;
}

}  // namespace

int main() {
  // One plan serves every mix of prompts and single tokens.
  const Engine engine;
  const Plan plan = engine.plan(Variant().head_dim(kDim).layout(Layout::thd).mask(dsl::causal()),
                                {.batch = kMostRequests,
                                 .heads = kHeads,
                                 .kv_heads = kKvHeads,
                                 .seq_q = kMostTokens,
                                 .seq_k = std::int64_t{kPagesEach} * kPageRows},
                                {.forward = false, .decode = true});
  const Buffer workspace = engine.allocate(plan.workspace_bytes());
  const Array k_cache(engine, bf16, {kPages, kPageRows, kKvHeads, kDim});
  const Array v_cache(engine, bf16, {kPages, kPageRows, kKvHeads, kDim});
  Array q(engine, bf16, {kMostTokens, kHeads, kDim}),
      out(engine, bf16, {kMostTokens, kHeads, kDim});
  Array k(engine, bf16, {kMostTokens, kKvHeads, kDim}),
      v(engine, bf16, {kMostTokens, kKvHeads, kDim});
  Array cu_seqlens_q(engine, DType::int32, {kMostRequests + 1});
  Array lengths(engine, DType::int32, {kMostRequests});
  Array page_table(engine, DType::int32, {kMostRequests, kPagesEach});
  Array slot_mapping(engine, DType::int32, {kMostTokens});

  Scheduler scheduler(
      {{0, 100, 130}, {1, 5, 20}, {2, 70, 75}, {3, 1, 60}, {4, 130, 140}, {5, 9, 12}});
  int steps = 0;
  bool right = true;
  for (; !scheduler.is_done(); ++steps) {
    const Batch batch = scheduler.next();
    cu_seqlens_q.assign(batch.cu_seqlens_q);
    lengths.assign(batch.lengths);
    page_table.assign(batch.page_table);
    slot_mapping.assign(batch.slot_mapping);
    v.assign(vectors_of(batch.values, std::size_t{kKvHeads} * kDim));

    // A model makes these two calls in each layer. The lengths include the rows just appended.
    engine.append({.k_new = k.tensor(),
                   .v_new = v.tensor(),
                   .k_cache = k_cache.tensor(),
                   .v_cache = v_cache.tensor(),
                   .slot_mapping = slot_mapping.tensor()});
    plan.decode({.q = q.tensor(),
                 .cache = {.k = k_cache.tensor(),
                           .v = v_cache.tensor(),
                           .lengths = lengths.tensor(),
                           .page_table = page_table.tensor()},
                 .out = out.tensor(),
                 .cu_seqlens_q = cu_seqlens_q.tensor()},
                workspace);
    engine.synchronize();  // which would throw for a wrong length, page or slot

    right = right &&
            std::ranges::equal(out.values(), vectors_of(batch.expected, std::size_t{kHeads} * kDim),
                               [](double x, double y) { return std::abs(x - y) <= y / 128; });
  }
  std::printf("6 requests in %d steps on %s: %s\n", steps, engine.device_name().c_str(),
              right ? "right" : "wrong");
  return right ? 0 : 1;
}
