// Masks such as ids[q] == ids[kv], whose documents get tiles of their own if the ids allow it.
#include <algorithm>
#include <cmath>
#include <limits>

#include "tests/attention/common.hpp"
#include "tests/support/peaks.hpp"

namespace flashjit::test {
namespace {

using namespace dsl;

struct Run {
  int id, length;
};
using Runs = std::vector<Run>;

/// A list for each batch entry, whose last run goes on to the end.
void bind_runs(Problem& p, const std::vector<Runs>& entries, const std::string& name = "ids") {
  p.input(name, {std::ssize(entries), p.description.seq_k}).generate([&](const Extents& at) {
    std::int64_t left = at[1];
    for (const Run& run : entries[at[0]]) {
      if ((left -= run.length) < 0) return run.id;
    }
    return entries[at[0]].back().id;
  });
}

Runs equal_runs(int count, int length) {
  Runs runs;
  runs.reserve(count);
  for (int id = 0; id < count; ++id) runs.push_back({id, length});
  return runs;
}

/// So costly that even a small call has a table.
Variant windowed() {
  const Input ids = input<std::int64_t>("ids", 2);
  return shared::window().head_dim(128).mask(
      shared::window().mask() && floor_div(ids(batch, kv), 2) == floor_div(ids(batch, q), 2));
}

/// Zero times NaN is NaN, so a tile that two documents shared would pass it on.
bool keeps_apart(Problem& p, int first_length) {
  p.v.slice(p.row_axis(), 0, first_length).fill(std::numeric_limits<double>::quiet_NaN());
  p.forward();
  const Array others = p.out.slice(p.row_axis(), first_length, p.description.seq_q - first_length);
  return std::ranges::all_of(others.values(), [](double x) { return std::isfinite(x); });
}

}  // namespace

TEST_SUITE_BEGIN("small");

TEST_CASE("documents: each batch entry has its own, or ids that must be evaluated") {
  Problem p(shared::documents(), {.batch = 5, .heads = 2, .kv_heads = 1, .seq_q = 531});
  bind_runs(p, {{{-4, 3}, {0, 270}, {1, 1}, {5, 110}, {6, 128}, {9, 1}},
                {{7, 1}},
                {{0, 200}, {1, 150}, {0, 100}, {2, 1}},
                {{1, 200}, {2, 150}, {1, 1}},
                equal_runs(60, 9)});
  impose({Peaks::Kind::retrieved, 8}, p);
  verify_both_forms(p);
  p.prepare_mask();
  p.verify();
}

TEST_CASE("documents: with a window or none, and a table for only some batch entries") {
  Problem p(windowed(), {.batch = 2, .heads = 2, .kv_heads = 1, .seq_q = 390});
  bind_runs(p, {{{2, 70}, {3, 70}, {4, 5}, {6, 200}, {-1, 1}}, {{4, 100}, {2, 150}, {5, 1}}});
  impose({Peaks::Kind::large, 3}, p);
  p.verify();
  p.scalars = window_sides(90, 17);
  p.verify();
}

TEST_CASE("documents: deterministic gradients") {
  Problem p(shared::documents(), {.heads = 2, .kv_heads = 1, .seq_q = 400});
  p.options().deterministic = true;
  bind_documents(p, {130, 20, 250});
  impose({Peaks::Kind::diagonal, 8}, p);
  p.verify();
  check_repeatable(p, 2);
}

TEST_CASE("documents: segments in which queries and keys coincide, and others") {
  Problem p(shared::documents(), {.batch = 2, .seq_q = 400, .fp32_results = true});
  bind_documents(p, {90, 200, 110});
  verify_in_pieces(p, {.q = {200}, .kv = {200}, .batch = {1}});
}

TEST_CASE("documents: short items that are drawn for several heads at once") {
  Problem p(shared::documents(), {.batch = 4, .heads = 16, .seq_q = 60, .backward = false});
  bind_documents(p, {10, 20, 30});
  p.verify();
}

TEST_CASE("documents: another condition beside them") {
  Problem p(shared::documents().mask(shared::documents().mask() && kv % 3 != 1),
            {.seq_q = 300, .backward = false});
  bind_documents(p, {170, 130});
  p.verify();
}

TEST_CASE("documents: they share no tile on a GPU" * doctest::skip(!on_gpu())) {
  for (const int last_id : {9, -1}) {
    Problem p(shared::documents(), {.seq_q = 700, .backward = false});
    bind_runs(p, {{{1, 70}, {2, 500}, {last_id, 1}}});
    CHECK(keeps_apart(p, 70));
  }
}

TEST_SUITE_END();

TEST_SUITE_BEGIN("wide");

TEST_CASE("documents: the queries' ids may agree with the keys', or not") {
  Problem p(shared::documents().mask(same_document(input<int>("q_ids", 2), input<int>("ids", 2))),
            {.batch = 2, .seq_q = 300});
  bind_runs(p, {{{0, 170}, {1, 1}}, {{0, 170}, {1, 1}}});
  bind_runs(p, {{{0, 170}, {1, 1}}, {{0, 171}, {1, 1}}}, "q_ids");
  p.verify();
}

TEST_CASE("documents: their prepared mask serves a plan that needs its cells") {
  Problem p(shared::documents(), {.seq_q = 300});
  bind_documents(p, {170, 130});
  p.prepare_mask();
  Problem biased(shared::documents().score(score + input("bias", fp16, 2)(q, kv)), {.seq_q = 300});
  biased.inputs = p.inputs;
  biased.input("bias", {300, 300});
  biased.prepared_mask = p.prepared_mask;
  biased.verify();
}

TEST_CASE("documents: with dropout, sinks and a score function of distance") {
  Problem p(shared::relative().sinks(true).mask(shared::documents().mask()),
            {.batch = 2, .heads = 2, .seq_q = 400});
  bind_relative(p);
  bind_documents(p, {141, 30, 229});
  verify_both_forms(p);
}

TEST_SUITE_END();

TEST_SUITE("large" * doctest::skip(!on_gpu())) {
  TEST_CASE("documents: one whose ends lie more than a round of the search apart") {
    Problem p(windowed(), {.seq_q = 20000});
    p.scalars = window_sides(40, 40);
    bind_runs(p, {{{0, 333}, {2, 18500}, {4, 1}}});
    p.verify();
    CHECK(keeps_apart(p, 333));
  }
}

}  // namespace flashjit::test
