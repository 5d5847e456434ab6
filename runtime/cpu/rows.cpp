#include "runtime/cpu/rows.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstddef>
#include <span>
#include <utility>

#include "runtime/arguments/check_cache.hpp"
#include "runtime/arguments/faults.hpp"
#include "runtime/cpu/fp8.hpp"
#include "runtime/cpu/kv_cache.hpp"
#include "templates/common/audit.cuh"
#include "templates/common/parameters.cuh"

namespace flashjit::detail::cpu {
namespace {

using Piece = std::array<float, kMaxWidth>;

fj::Rows from_column(fj::Rows tensor, int column) {
  tensor.data = address_of(tensor, {}, column);
  return tensor;
}

fj::Rows as_rows(const fj::PerHead& tensor) {
  return {tensor.data, 0, 0, tensor.stride, tensor.type};
}

/// Calls `body(column, size)`.
template <class Body>
void for_each_piece(int width, const Body& body) {
  for (int column = 0; column < width; column += kMaxWidth)
    body(column, std::min(kMaxWidth, width - column));
}

void add_piece(const RowAccess& access, const fj::Rows& tensor, RowIndex at, int column, int size,
               float share, Piece& sum) {
  Piece part;
  access.read(from_column(tensor, column), at, 1, size, {part.data()});
  for (int i = 0; i < size; ++i) sum[i] += share * part[i];
}

void refuse_if_large(fj::FaultKind kind, float lse, RowIndex at) {
  if (fj::is_finite_from(fj::kNeedsResidual, lse))
    refuse({kind, at.head, std::bit_cast<int>(lse), 0, at.row});
}

/// What each of two results is multiplied by when they merge.
struct Shares {
  float own = 0;
  float other = 0;
  float lse = -kInfinity;
  float residual = 0;
};

Shares merge_shares(SoftmaxState state, SoftmaxState other_state, float sink) {
  double peak = std::max({state.peak, other_state.peak, sink});
  if (peak == -kInfinity) peak = 0;
  const auto weight = [&](double logit) {
    return logit == -kInfinity ? 0 : std::exp(logit - peak);
  };
  const double own = weight(state.peak);
  const double other = weight(other_state.peak) * other_state.total;
  const double total = own * state.total + other + weight(sink);
  if (total == 0) return {};
  const auto lse = static_cast<float>(peak + std::log(total));
  return {static_cast<float>(own / total), static_cast<float>(other / total), lse,
          static_cast<float>(peak - lse + std::log(total))};
}

class CpuRowOperations final : public RowOperations {
 public:
  CpuRowOperations(const TileKernels& kernels, std::shared_ptr<ThreadPool> pool)
      : access_(kernels), pool_(std::move(pool)) {}

  void merge(const MergeCall& call, Stream /*stream*/) const override {
    for_each_row(call.extents, [&](RowIndex at) { merge_row(call, at); });
  }

  void append(const SlotAppendCall& call, Stream /*stream*/) const override {
    check_slots(call);
    for (const fj::AppendPart* part : {&call.k, &call.v}) {
      for_each_row(part->extents,
                   [&](RowIndex at) { append_to_slot(access_, *part, call.mapping, at); });
    }
  }

  void move(const MoveCall& call, Stream /*stream*/) const override {
    for_each_row(call.extents, [&](RowIndex at) {
      for_each_piece(call.extents.width, [&](int column, int size) {
        Piece piece;
        const Matrix source{call.source.data != nullptr ? piece.data() : nullptr};
        if (source.data != nullptr)
          access_.read(from_column(call.source, column), at, 1, size, source);
        access_.deliver(from_column(call.target, column), at, 1, size, source, call.add);
      });
    });
  }

  void move_all(fj::MoveCalls calls, Stream stream) const override {
    for (int i = 0; i < calls.count; ++i) move(calls.at[i].call, stream);
  }

  void audit(const fj::AuditCall& call, Stream /*stream*/) const override {
    fj::run_audit(call, 0, 1);
  }

  void row_delta(const DeltaCall& call, Stream /*stream*/) const override {
    for_each_row(call.extents, [&](RowIndex at) {
      float delta = access_.delta(call, at);
      access_.write(call.delta, at, 1, 1, {&delta});
    });
  }

 private:
  void merge_row(const MergeCall& call, RowIndex at) const {
    const std::span parts(call.parts, call.count);
    std::array<SoftmaxState, fj::kMaxMergeParts> states;
    const float sink = call.sinks.data != nullptr
                           ? access_.number(call.sinks, at.head + call.head_offset)
                           : -kInfinity;
    float peak = sink;
    for (int i = 0; i < call.count; ++i) {
      states[i] = access_.state(parts[i].lse, at);
      peak = std::max(peak, states[i].peak);
    }
    if (peak == -kInfinity) peak = 0;

    std::array<float, fj::kMaxMergeParts> weights{};
    double total = std::exp(double{sink} - peak);
    int unknown = -1;  // a part that counts, and whose residual would
    for (int i = 0; i < call.count; ++i) {
      if (states[i].peak == -kInfinity) continue;
      const bool is_bare = parts[i].lse.residual.data == nullptr || std::isnan(states[i].total);
      total += weights[i] = static_cast<float>(std::exp(double{states[i].peak} - peak) *
                                               (is_bare ? 1 : states[i].total));
      if (is_bare && weights[i] > 0 && fj::is_finite_from(fj::kNeedsResidual, peak)) unknown = i;
    }
    if (unknown >= 0 && weights[unknown] != static_cast<float>(total)) {
      refuse({fj::FaultKind::part_residual, at.head, std::bit_cast<int>(states[unknown].peak),
              unknown, at.row});
    }
    for_each_piece(call.extents.width, [&](int column, int size) {
      Piece sum{};
      for (int i = 0; i < call.count; ++i) {
        if (weights[i] == 0) continue;
        add_piece(access_, parts[i].out, at, column, size, static_cast<float>(weights[i] / total),
                  sum);
      }
      access_.write(from_column(call.out, column), at, 1, size, {sum.data()});
    });
    const auto lse = static_cast<float>(peak + std::log(total));
    const double residual = total == 0 ? 0 : double{peak} - lse + std::log(total);
    access_.write(call.lse, at, lse, unknown >= 0 ? NAN : static_cast<float>(residual));
  }

  template <class Body>
  void for_each_row(const RowExtents& extents, const Body& body) const {
    constexpr int kRowsPerTask = 512;
    const BlockGrid grid{extents.batch, extents.heads, extents.rows, kRowsPerTask};
    pool_->run(grid.size(), [&](Index task, int /*worker*/) {
      const RowBlock block = grid[task];
      for (int row = block.rows.begin; row < block.rows.end; ++row)
        body({block.entry, row, block.head});
    });
  }

  RowAccess access_;
  std::shared_ptr<ThreadPool> pool_;
};

}  // namespace

void* address_of(const fj::Rows& tensor, RowIndex at, int column) {
  const Index offset = at.entry * tensor.batch_stride + at.row * tensor.row_stride +
                       at.head * tensor.head_stride + column;
  return static_cast<std::byte*>(tensor.data) + offset * fj::bytes_of(tensor.type);
}

RowAccess::RowAccess(const TileKernels& kernels)
    : widen_{kernels.widen[0], kernels.widen[1], kernels.widen[2], Fp8<fj::FloatType::e4m3>::widen,
             Fp8<fj::FloatType::e5m2>::widen},
      narrow_{kernels.narrow[0], kernels.narrow[1], kernels.narrow[2],
              Fp8<fj::FloatType::e4m3>::narrow, Fp8<fj::FloatType::e5m2>::narrow} {}

void RowAccess::read(const fj::Rows& tensor, RowIndex first, int rows, int width,
                     Matrix target) const {
  widen_[static_cast<int>(tensor.type)](address_of(tensor, first), tensor.row_stride, target.data,
                                        target.stride, rows, width);
}

void RowAccess::read_columns(const fj::Rows& tensor, Index column_stride, RowIndex first, int rows,
                             int width, Matrix target) const {
  for (int row = 0; row < rows; ++row) {
    widen_[static_cast<int>(tensor.type)](address_of(tensor, first.below(row)), column_stride,
                                          target[row], 1, width, 1);
  }
}

void RowAccess::write(const fj::Rows& tensor, RowIndex first, int rows, int width,
                      Matrix source) const {
  narrow_[static_cast<int>(tensor.type)](source.data, source.stride, address_of(tensor, first),
                                         tensor.row_stride, rows, width);
}

void RowAccess::write(const fj::LseRows& lse, RowIndex at, float rounded, float residual) const {
  if (lse.rounded.data != nullptr) write(lse.rounded, at, 1, 1, {&rounded});
  if (lse.residual.data != nullptr) write(lse.residual, at, 1, 1, {&residual});
}

void RowAccess::deliver(const fj::Rows& tensor, RowIndex first, int rows, int width, Matrix source,
                        bool add) const {
  if (rows == 0) return;
  if (source.data == nullptr) {
    Piece zeros{};
    if (!add) write(tensor, first, rows, width, {zeros.data(), 0});
  } else if (add) {
    Piece sum;
    for (int row = 0; row < rows; ++row) {
      read(tensor, first.below(row), 1, width, {sum.data()});
      for (int i = 0; i < width; ++i) sum[i] += source[row][i];
      write(tensor, first.below(row), 1, width, {sum.data()});
    }
  } else {
    write(tensor, first, rows, width, source);
  }
}

float RowAccess::number(const fj::Rows& tensor, RowIndex at) const {
  float value = 0;
  read(tensor, at, 1, 1, {&value});
  return value;
}

float RowAccess::number(const fj::PerHead& tensor, int head) const {
  return number(as_rows(tensor), {0, 0, head});
}

SoftmaxState RowAccess::state(const fj::LseRows& lse, RowIndex at) const {
  const double residual = lse.residual.data != nullptr ? number(lse.residual, at) : 0;
  return {number(lse.rounded, at), std::exp(residual)};
}

void RowAccess::deliver(const fj::PerHead& tensor, int head, float value, bool add) const {
  deliver(as_rows(tensor), {0, 0, head}, 1, 1, {&value}, add);
}

void RowAccess::finish(const RowResult& result, RowIndex at, int width, SoftmaxState own,
                       const fj::Rows& values) const {
  const SoftmaxState other =
      result.other_out.data != nullptr ? state(result.other_lse, at) : SoftmaxState{};
  const float sink = result.sinks.data != nullptr
                         ? number(result.sinks, at.head + result.head_offset)
                         : -kInfinity;
  const Shares shares = merge_shares(own, other, sink);
  if (result.other_lse.residual.data == nullptr && shares.own * shares.other != 0)
    refuse_if_large(fj::FaultKind::previous_residual, other.peak, at);
  for_each_piece(result.out.data != nullptr ? width : 0, [&](int column, int size) {
    Piece sum;
    std::fill_n(sum.begin(), size, 0.0F);
    for (const auto& [tensor, share] :
         {std::pair{&values, shares.own}, {&result.other_out, shares.other}}) {
      // An empty result may hold anything, and a NaN share may belong to one that is absent.
      if (share == 0 || tensor->data == nullptr) continue;
      add_piece(*this, *tensor, at, column, size, share, sum);
    }
    write(from_column(result.out, column), at, 1, size, {sum.data()});
  });
  write(result.lse, at, shares.lse, shares.residual);
}

float RowAccess::delta(const DeltaCall& call, RowIndex at) const {
  double sum = call.dlse.data != nullptr ? -number(call.dlse, at) : 0;
  bool has_gradient = sum != 0;
  for_each_piece(call.extents.width, [&](int column, int size) {
    Piece out;
    Piece dout;
    read(from_column(call.out, column), at, 1, size, {out.data()});
    read(from_column(call.dout, column), at, 1, size, {dout.data()});
    for (int i = 0; i < size; ++i) sum += double{out[i]} * dout[i];
    has_gradient |= std::any_of(dout.begin(), dout.begin() + size, [](float x) { return x != 0; });
  });
  if (has_gradient && call.bare_lse.data != nullptr)
    refuse_if_large(fj::FaultKind::residual, number(call.bare_lse, at), at);
  return static_cast<float>(sum);
}

std::shared_ptr<const RowOperations> make_row_operations(const TileKernels& kernels,
                                                         std::shared_ptr<ThreadPool> pool) {
  return std::make_shared<CpuRowOperations>(kernels, std::move(pool));
}

}  // namespace flashjit::detail::cpu
