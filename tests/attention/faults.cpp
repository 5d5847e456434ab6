// Lengths, indices and cu_seqlens that are wrong: each is an error, and leads nowhere it must not.
#include <climits>

#include <fmt/core.h>

#include "runtime/backend/device.hpp"
#include "tests/attention/common.hpp"

namespace flashjit::test {
namespace {

using doctest::Contains;

bool refuses_at_once(const Operands& p) { return p.engine.device() == DeviceKind::cpu; }

/// The CPU refuses the call itself and writes nothing. A GPU writes only `results`, and reports
/// once.
template <class Arguments>
void check_fails(Operands& p, void (Plan::*pass)(const Arguments&, Workspace, Stream) const,
                 const Arguments& arguments, const std::string& message) {
  p.upload();
  const GuardedBuffer workspace(p.engine, p.plan().workspace_bytes(arguments));
  const auto call = [&] { (p.plan().*pass)(arguments, workspace.memory(), nullptr); };
  if (refuses_at_once(p)) {
    CHECK_THROWS_WITH_AS(call(), Contains(message.c_str()), InvalidArgument);
    p.collect({});
  } else {
    call();
    CHECK_THROWS_WITH_AS(p.engine.synchronize(), Contains(message.c_str()), InvalidArgument);
    p.collect(p.results());
  }
  CHECK(workspace.guards_intact());
}

/// On a GPU the call is also cut to the cache as the reference cuts it.
void check_refused(Decoding& p, const std::string& message) {
  for (const int splits : {1, 3}) {
    p.options().num_splits = splits;
    const check::Reference reference(p.variant, p.arguments(Side::host));
    check_fails(p, &Plan::decode, p.arguments(), message);
    if (!refuses_at_once(p)) p.check_results(reference);
  }
  CHECK_THROWS_WITH_AS(p.plan().check_cache(p.arguments()), Contains(message.c_str()),
                       InvalidArgument);
}

void check_accepted(Decoding& p) {
  p.verify();
  CHECK_NOTHROW(p.plan().check_cache(p.arguments()));
}

/// Three requests whose 160 rows all hold numbers, so that any length gives a result.
Requests full_caches(std::int64_t page_size) {
  return {.heads = 4, .kv_heads = 2, .lengths = {160, 160, 160}, .page_size = page_size};
}

Array page_entry(const Decoding& p, int request, int column) {
  return p.page_table.slice(0, request, 1).slice(1, column, 1);
}

}  // namespace

TEST_SUITE_BEGIN("small");

TEST_CASE("fault: an append that does not fit") {
  for (const int page_size : {0, 16}) {
    for (const int length : {62, 64}) {
      Decoding p(shared::causal(), {.heads = 2,
                                    .lengths = {59, length, 10},
                                    .queries = {length == 62 ? 5 : 0},
                                    .fresh = {5},
                                    .capacity = 64,
                                    .page_size = page_size,
                                    .rotated = 32});
      check_refused(p, fmt::format("request 1: 5 new rows do not fit after cache.lengths, {}; the "
                                   "capacity is 64",
                                   length));
    }
  }
}

TEST_CASE("fault: two requests append to one row") {
  const auto check_overlap = [](Decoding& p, const std::string& message) {
    check_fails(p, &Plan::decode, p.arguments(), message);
    CHECK_THROWS_WITH_AS(p.plan().check_cache(p.arguments()), Contains(message.c_str()),
                         InvalidArgument);
  };
  Decoding slots(shared::causal(), {.lengths = {7, 30, 11}, .fresh = {5}, .slots = {2, 0, 2}});
  check_overlap(slots, "requests 0 and 2 both append to row 11 of slot 2");

  Decoding odd(shared::causal(), {.lengths = {4, 5}, .fresh = {5}, .page_size = 3});
  const auto shared_page = static_cast<int>(page_entry(odd, 0, 2).values()[0]);
  page_entry(odd, 1, 3).fill(shared_page);
  check_overlap(odd, fmt::format("requests 0 and 1 both append to row 0 of page {}", shared_page));

  // Far apart among many, and not in their first pages.
  for (const int page_size : {1, 16}) {
    Requests requests{.lengths = std::vector(150, 13),
                      .queries = std::vector(150, 0),
                      .fresh = std::vector(150, 4),
                      .page_size = page_size};
    requests.queries[0] = 1;
    Decoding p(shared::packed_causal(), requests);
    const auto page = static_cast<int>(page_entry(p, 3, 16 / page_size).values()[0]);
    page_entry(p, 148, 16 / page_size).fill(page);
    check_overlap(p, fmt::format("requests 3 and 148 both append to row 0 of page {}", page));
  }
}

TEST_CASE("fault: check_cache alone refuses an append onto a row that another request reads") {
  Decoding p(shared::packed_causal(),
             {.lengths = {17, 25}, .queries = {1, 1}, .fresh = {1, 0}, .page_size = 16});
  const auto page = static_cast<int>(page_entry(p, 1, 1).values()[0]);
  page_entry(p, 0, 1).fill(page);
  p.verify();
  const std::string message =
      fmt::format("request 0 appends to row 1 of page {}, which request 1 reads", page);
  CHECK_THROWS_WITH_AS(p.plan().check_cache(p.arguments()), Contains(message.c_str()),
                       InvalidArgument);
}

TEST_CASE("fault: a length outside the cache") {
  for (const int page_size : {0, 16}) {
    for (const int length : {-1, 161, INT_MAX, INT_MIN}) {
      Decoding p(shared::causal(), full_caches(page_size));
      p.lengths.slice(0, 1, 1).fill(length);
      check_refused(p, fmt::format("request 1: cache.lengths is {}; expected from 0 to the "
                                   "capacity, 160",
                                   length));
    }
  }
}

TEST_CASE("fault: the last of many requests, which has no query") {
  Requests requests{.lengths = std::vector(130, 0), .queries = std::vector(130, 0)};
  requests.lengths[0] = requests.queries[0] = 2;
  Decoding p(shared::packed_causal(), requests);
  p.lengths.slice(0, 129, 1).fill(-2);
  check_refused(p, "request 129: cache.lengths is -2");
}

TEST_CASE("fault: a page outside the cache, read or appended to") {
  for (const int page_size : {2, 16, 19, 128}) {
    for (const auto& [row, page] : {std::pair{0, 9999}, {64, INT_MIN}, {140, -1}}) {
      Decoding p(shared::causal(),
                 {.heads = 2, .lengths = {9, 140}, .fresh = {1}, .page_size = page_size});
      page_entry(p, 1, row / page_size).fill(page);
      check_refused(p, fmt::format("request 1: cache.page_table[1][{}] is {}; the cache has {}",
                                   row / page_size, page, p.k.shape()[0]));
    }
  }
}

TEST_CASE("fault: a prompt that starts at length 0 and runs out of pages") {
  Decoding p(shared::causal(), {.lengths = {0}, .queries = {0}, .fresh = {20}, .page_size = 16});
  page_entry(p, 0, 1).fill(-1);
  check_refused(p, "request 0: cache.page_table[0][1] is -1");
}

TEST_CASE("fault: a slot outside the cache") {
  for (const int slot : {4, INT_MAX}) {
    Decoding p(shared::causal(),
               {.heads = 2, .lengths = {150, 9, 70}, .fresh = {1}, .slots = {0, 1, 2}});
    p.slots.slice(0, 1, 1).fill(slot);
    check_refused(p, fmt::format("request 1: cache.slots is {}; the cache has 4 slots", slot));
  }
}

TEST_CASE("fault: left padding outside a request's rows") {
  Requests requests = full_caches(0);
  requests.left_padding = {0, 0, 0};
  for (const int padding : {-7, 161, INT_MAX}) {
    Decoding p(shared::causal(), requests);
    p.left_padding.slice(0, 2, 1).fill(padding);
    check_refused(p, fmt::format("request 2: cache.left_padding is {}; expected", padding));
  }
}

TEST_CASE("fault: a rotary position past the tables, of a key or of a query") {
  for (const auto& [queries, fresh] : {std::pair{1, 3}, {3, 1}}) {
    Decoding p(
        shared::causal(),
        {.lengths = {3, 8}, .queries = {queries}, .fresh = {fresh}, .capacity = 16, .rotated = 32});
    p.cos = p.cos.slice(0, 0, 10);
    p.sin = p.sin.slice(0, 0, 10);
    check_refused(p, "request 1: it reaches the rotary position 10; the tables have 10");
  }
}

TEST_CASE("fault: none for a negative slot or a length of 0") {
  Decoding slots(shared::causal(),
                 {.lengths = {20, 9, 30}, .fresh = {1}, .slots = {0, 1, 2}, .rotated = 32});
  slots.slots.set({-1, 1, INT_MIN});
  slots.lengths.set({20, 9, 31});
  check_accepted(slots);

  Decoding idle(shared::causal(), {.lengths = {0, 9}, .slots = {0, 1}, .left_padding = {0, 2}});
  idle.slots.set({99, 1});
  idle.left_padding.set({5, 2});
  check_accepted(idle);

  Decoding pages(shared::causal(), {.lengths = {0, 40, 0}, .fresh = {1}, .page_size = 16});
  page_entry(pages, 0, 0).fill(-1);
  check_accepted(pages);
}

TEST_CASE("fault: a missing page counts only if the mask leaves one of its keys visible") {
  Decoding p(shared::dense_mask(), {.lengths = {200}, .queries = {2}, .page_size = 16});
  const Array& visible = p.input("visible", {2, 200});
  visible.generate([](const Extents& at) { return at[1] / 16 != 3; });
  page_entry(p, 0, 3).fill(-1);
  p.verify();
  visible.slice(0, 1, 1).slice(1, 63, 1).fill(1);
  check_refused(p, "cache.page_table[0][3] is -1");

  for (const auto& [left, is_seen] : {std::pair{38, false}, {39, true}}) {
    Decoding windowed(shared::window(), {.lengths = {200}, .queries = {2}, .page_size = 16});
    windowed.scalars = window_sides(left, 0);
    windowed.page_table.slice(1, 0, 10).fill(INT_MAX);
    is_seen ? check_refused(windowed, "cache.page_table[0][9]") : check_accepted(windowed);
  }
}

TEST_CASE("fault: cu_seqlens in decoding") {
  const std::map<std::string, std::vector<double>> cases{
      {"[0] is -1", {-1, 2, 5}}, {"[2] is 1", {0, 2, 1}}, {"[1] is 6", {0, 6, 5}}};
  for (const auto& [message, offsets] : cases) {
    for (const bool of_queries : {true, false}) {
      Decoding p(shared::packed_causal(),
                 {.lengths = {9, 20}, .queries = {2, 3}, .fresh = {3, 2}, .capacity = 32});
      (of_queries ? p.cu_seqlens_q : p.cu_seqlens_new).set(offsets);
      check_fails(p, &Plan::decode, p.arguments(),
                  (of_queries ? "cu_seqlens_q" : "cu_seqlens_new") + message);
    }
  }
}

TEST_CASE("fault: cu_seqlens in both passes") {
  const std::map<std::string, std::vector<double>> cases{
      {"[0] is -1; it must be at least 0", {-1, 140, 150, 300}},
      {"[2] is 10; it must be at least 290", {0, 290, 10, 300}},
      {"[3] is 301; it must be at most 300", {0, 140, 150, 301}}};
  Problem p(shared::packed_window(), {.cu_seqlens_q = {0, 140, 150, 300}});
  for (const BackwardForm form : {BackwardForm::fused, BackwardForm::split}) {
    p.options().backward_form = form;
    for (const auto& [message, offsets] : cases) {
      for (const bool of_queries : {true, false}) {
        const Array& spoilt = of_queries ? p.cu_seqlens_q : p.cu_seqlens_k;
        const std::string text = (of_queries ? "cu_seqlens_q" : "cu_seqlens_k") + message;
        spoilt.set(offsets);
        if (form == BackwardForm::fused)
          check_fails(p, &Plan::forward, p.forward_arguments(), text);
        check_fails(p, &Plan::backward, p.backward_arguments(), text);
        spoilt.set({0, 140, 150, 300});
      }
    }
  }
  p.verify();
}

TEST_CASE("fault: sequences that overlap do not stall the ordered backward") {
  Problem p(shared::packed_window(), {.heads = 3, .cu_seqlens_q = {0, 140, 150, 400}});
  p.options().deterministic = true;
  if (on_hopper_kernels()) p.options().backward_form = BackwardForm::fused;
  p.cu_seqlens_k.set({0, 390, 0, 400});
  check_fails(p, &Plan::backward, p.backward_arguments(), "cu_seqlens_k[2] is 0");
  p.cu_seqlens_k.set({0, 140, 150, 400});
  p.verify();
}

TEST_CASE("fault: on a GPU the next call reports it instead of running" *
          doctest::skip(!on_gpu())) {
  Decoding wrong(shared::causal(), full_caches(16));
  Decoding right(shared::causal(), {.lengths = {9}, .fresh = {1}});
  wrong.lengths.set({160, 160, 161});
  wrong.upload();
  right.upload();
  const Engine& engine = wrong.engine;
  const Buffer workspace =
      engine.allocate(std::max(wrong.plan().workspace_bytes(), right.plan().workspace_bytes()));
  const std::vector<std::function<void()>> later_calls{
      [&] { right.plan().decode(right.arguments(), workspace); },
      [&] { right.plan().forward({}, workspace); },
      [&] { right.plan().backward({}, workspace); },
      [&] { right.plan().check_cache(right.arguments()); },
      [&] { right.out.fetch(); },
      [&] { engine.check_faults(); }};
  for (const auto& call : later_calls) {
    wrong.plan().decode(wrong.arguments(), workspace);
    detail::device_of(engine)->synchronize(nullptr);  // as a user's own would, this reports nothing
    CHECK_THROWS_WITH_AS(
        call(), Contains("earlier call on this GPU gave wrong results: request 2: cache.lengths"),
        InvalidArgument);
    CHECK_NOTHROW(engine.check_faults());
    right.collect({});
  }
  right.verify();
}

TEST_SUITE_END();

}  // namespace flashjit::test
