// Segments, head and batch offsets, partial results and accumulation.
#include "tests/attention/common.hpp"

namespace flashjit::test {
namespace {

struct Range {
  std::int64_t start, length;
};

std::vector<Range> ranges(Extents cuts, std::int64_t total) {
  std::vector<Range> list;
  cuts.push_back(total);
  for (const std::int64_t end : cuts) {
    const std::int64_t start = list.empty() ? 0 : list.back().start + list.back().length;
    list.push_back({start, end - start});
  }
  return list;
}

/// The part of a problem that one call sees.
struct Piece {
  const Problem* problem;
  Range batch, heads, q, kv;

  [[nodiscard]] Tensor cut(Tensor tensor, int row_axis, Range rows, int head_axis,
                           std::int64_t group = 1) const {
    if (!tensor.given()) return tensor;
    if (problem->variant.layout() != Layout::thd)
      tensor = tensor.slice(0, batch.start, batch.length);
    return tensor.slice(row_axis, rows.start, rows.length)
        .slice(head_axis, heads.start / group, heads.length / group);
  }
  [[nodiscard]] Tensor queries(const Tensor& tensor) const {
    return cut(tensor, problem->row_axis(), q, problem->head_axis());
  }
  [[nodiscard]] Tensor keys(const Tensor& tensor) const {
    const Description& d = problem->description;
    return cut(tensor, problem->row_axis(), kv, problem->head_axis(), d.heads / d.kv_heads);
  }
  [[nodiscard]] Tensor numbers(const Tensor& tensor) const {
    return cut(tensor, tensor.rank - 1, q, tensor.rank - 2);
  }

  template <class Arguments>
  [[nodiscard]] Arguments place(Arguments call) const {
    call.q = queries(call.q);
    call.k = keys(call.k);
    call.v = keys(call.v);
    call.out = queries(call.out);
    call.lse = numbers(call.lse);
    call.lse_residual = numbers(call.lse_residual);
    call.placement = {.q = {q.start, problem->description.seq_q},
                      .kv = {kv.start, problem->description.seq_k},
                      .batch_offset = batch.start,
                      .head_offset = heads.start};
    return call;
  }

  [[nodiscard]] ForwardArguments forward() const {
    ForwardArguments call = place(problem->forward_arguments());
    if (kv.start > 0) call.previous = {call.out, call.lse, call.lse_residual};
    call.partial = kv.start + kv.length < problem->description.seq_k;
    return call;
  }

  [[nodiscard]] BackwardArguments backward(bool first) const {
    BackwardArguments call = place(problem->backward_arguments());
    call.dout = queries(call.dout);
    call.dlse = numbers(call.dlse);
    call.dq = queries(call.dq);
    call.dk = keys(call.dk);
    call.dv = keys(call.dv);
    if (kv.start > 0) call.dsinks = {};  // each query counts once
    call.accumulate = {.dq = kv.start > 0, .dkv = q.start > 0, .inputs = !first};
    return call;
  }
};

std::vector<Piece> pieces(const Problem& problem, const Cuts& cuts) {
  const Description& d = problem.description;
  std::vector<Piece> list;
  for (const Range batch : ranges(cuts.batch, d.batch)) {
    for (const Range heads : ranges(cuts.heads, d.heads)) {
      for (const Range q : ranges(cuts.q, d.seq_q)) {
        for (const Range kv : ranges(cuts.kv, d.seq_k)) {
          list.push_back({&problem, batch, heads, q, kv});
        }
      }
    }
  }
  return list;
}

}  // namespace

void run_in_pieces(Problem& problem, const Cuts& cuts) {
  const std::vector<Piece> all = pieces(problem, cuts);
  // A call need not write the sink gradients of other heads than its own.
  if (!cuts.heads.empty()) problem.dsinks.fill(0);
  problem.upload();
  for (const Piece& piece : all) problem.launch(piece.forward());
  for (const Piece& piece : all) {
    if (problem.description.backward) problem.launch(piece.backward(&piece == all.data()));
  }
  problem.collect(problem.results());
}

void verify_in_pieces(Problem& problem, const Cuts& cuts) {
  run_in_pieces(problem, cuts);
  problem.check_results(problem.reference());
}

TEST_SUITE_BEGIN("small");

TEST_CASE("partial results chain over segments of the keys") {
  Problem p(shared::causal().sinks(true),
            {.heads = 2, .kv_heads = 1, .seq_q = 200, .seq_k = 333, .fp32_results = true});
  verify_in_pieces(p, {.kv = {70, 260}});
}

TEST_CASE("segments of the queries see their global positions") {
  Problem p(shared::window(), {.heads = 2, .seq_q = 301, .dlse = true, .fp32_results = true});
  p.scalars = window_sides(90, 17);
  verify_in_pieces(p, {.q = {45, 200}, .kv = {151}});
}

TEST_CASE("the split backward gives and continues partial gradients") {
  Problem p(shared::causal(), {.heads = 2, .kv_heads = 1, .seq_q = 230, .fp32_results = true});
  p.options().backward_form = BackwardForm::split;
  verify_in_pieces(p, {.q = {100}, .kv = {131}});
}

TEST_CASE("segments cut across packed sequences") {
  Problem p(shared::packed_window().sinks(true), {.heads = 2,
                                                  .kv_heads = 1,
                                                  .seq_q = 303,
                                                  .cu_seqlens_q = cumulative({9, 150, 0, 141}),
                                                  .fp32_results = true});
  p.scalars = window_sides(-1, 0);
  verify_in_pieces(p, {.q = {100}, .kv = {77, 159}});
}

TEST_CASE("a tensor mask is indexed by global positions in every segment") {
  Problem p(shared::documents(), {.batch = 2, .seq_q = 330, .fp32_results = true});
  bind_documents(p, {150, 30, 150});
  verify_in_pieces(p, {.q = {190}, .kv = {140}, .batch = {1}});
}

TEST_CASE("inputs, sinks and dropout see global heads and batch entries") {
  Problem p(shared::relative().sinks(true),
            {.batch = 2, .heads = 4, .kv_heads = 2, .seq_q = 100, .fp32_results = true});
  bind_relative(p);
  verify_in_pieces(p, {.kv = {37}, .heads = {2}, .batch = {1}});
}

TEST_CASE("a partial result continues into other memory and the input type") {
  Problem p(shared::full().sinks(true), {.heads = 2, .seq_q = 90, .seq_k = 200, .backward = false});
  const Array partial_out(p.engine, fp32, p.out.shape());
  const Array partial_lse(p.engine, fp32, p.lse.shape());
  ForwardArguments early = Piece{&p, {0, 1}, {0, 2}, {0, 90}, {0, 60}}.forward();
  ForwardArguments late = Piece{&p, {0, 1}, {0, 2}, {0, 90}, {60, 140}}.forward();
  early.out = partial_out.device();
  early.lse = partial_lse.device();
  late.previous = {early.out, early.lse};
  p.upload();
  p.launch(early);
  partial_out.fetch();
  partial_lse.fetch();
  p.launch(late);
  p.collect(p.outputs());
  p.check_results(p.reference());
  CHECK(partial_out.unchanged());
  CHECK(partial_lse.unchanged());
}

TEST_CASE("accumulating adds to what the gradients hold") {
  Problem p(shared::relative().sinks(true),
            {.heads = 2, .kv_heads = 1, .seq_q = 140, .seq_k = 75, .fp32_results = true});
  bind_relative(p);
  for (const auto& entry : p.gradients()) entry.second.fill(3);
  p.forward();
  BackwardArguments call = p.backward_arguments();
  call.accumulate = {.dq = true, .dkv = true, .inputs = true};
  p.launch(call);
  p.collect(p.gradients());
  for (const auto& entry : p.gradients()) {
    std::vector<double> values = entry.second.values();
    for (double& value : values) value -= 3;
    entry.second.set(values);
  }
  p.check_results(p.reference());
}

TEST_SUITE_END();
TEST_SUITE_BEGIN("wide");

TEST_CASE("eight chained segments are as accurate as one call") {
  Problem p(shared::causal(), {.heads = 2, .kv_heads = 1, .seq_q = 800, .fp32_results = true});
  verify_in_pieces(p, {.q = {400}, .kv = {100, 200, 300, 400, 500, 600, 700}});
}

TEST_CASE("packed segments with unequal lengths, dropout and a split backward") {
  Problem p(shared::packed_full().mask(dsl::causal()).dropout(0.2),
            {.heads = 4,
             .kv_heads = 2,
             .cu_seqlens_q = cumulative({200, 0, 31, 300}),
             .cu_seqlens_k = cumulative({310, 40, 0, 290}),
             .fp32_results = true});
  p.options().backward_form = BackwardForm::split;
  verify_in_pieces(p, {.q = {130, 231}, .kv = {320, 500}, .heads = {2}});
}

TEST_CASE("segments with a value size of its own in bhsd") {
  Problem p(shared::causal().head_dim(192).value_head_dim(128).layout(Layout::bhsd),
            {.batch = 2, .seq_q = 300, .fp32_results = true, .memory = Memory::padded});
  verify_in_pieces(p, {.q = {129}, .kv = {127}});
}

TEST_SUITE_END();

}  // namespace flashjit::test
