#include "runtime/distributed/binding.hpp"

#include <algorithm>

namespace flashjit::distributed::detail {

Binding::Binding(const Problem& problem, const RankProgram& program, bool packed,
                 const Tensors& tensors, void* workspace)
    : problem_(problem),
      program_(program),
      packed_(packed),
      tensors_(tensors),
      workspace_(static_cast<std::byte*>(workspace)),
      input_type_(callers(TensorName::q).type) {
  if (program.format.pass != Pass::backward) return;
  tensors_[static_cast<int>(TensorName::delta)] = packed_rows(
      {TensorName::delta, 1, sizeof(float)}, Store::caller, 0, problem.dimensions.heads);
}

fj::Rows Binding::packed_rows(const Field& field, Store store, std::int64_t cell, int heads) const {
  const fj::i64 batch = problem_.dimensions.batch;
  const fj::i64 width = field.width;
  return {.data = workspace_ + program_.buffers.offset(field.name, store) +
                  cell * batch * width * field.element_bytes,
          .batch_stride = packed_ ? 0 : heads * width,
          .row_stride = batch * heads * width,
          .head_stride = width,
          .type = field.element_bytes == sizeof(float) ? fj::FloatType::fp32 : input_type_};
}

fj::Rows Binding::rows(Payload payload, TensorName name, const Region& region, Place place) const {
  const std::vector<Field> fields = program_.format.fields(payload, place.store);
  const Field& field = *std::ranges::find(fields, name, &Field::name);
  if (!is_home(place.store))
    return packed_rows(field, place.store, place.cell, region.heads.size());

  const Side side = side_of(payload);
  fj::Rows home = place.store == Store::caller
                      ? callers(name)
                      : packed_rows(field, place.store, 0, problem_.dimensions.heads_on(side));
  if (home.data == nullptr) return home;
  if (place.store == Store::accumulator) {
    // It is never sent, so each head's rows can lie together, as the kernels like them.
    home.row_stride = field.width;
    home.head_stride = home.row_stride * problem_.on(side).rows(program_.rank);
    if (!packed_) home.batch_stride = home.head_stride * problem_.dimensions.heads_on(side);
  }
  const fj::i64 first = problem_.on(side).row_of(region.tokens.begin) * home.row_stride +
                        region.heads.begin * home.head_stride;
  home.data = static_cast<std::byte*>(home.data) + first * field.element_bytes;
  return home;
}

bool Binding::needs_no_staging(const Field& field, const Region& region) const {
  const fj::Rows& given = callers(field.name);
  const fj::Rows wanted = packed_rows(field, Store::staging, 0, region.heads.size());
  return given.row_stride == wanted.row_stride &&
         (region.heads.size() == 1 || given.head_stride == wanted.head_stride) &&
         (problem_.dimensions.batch == 1 || given.batch_stride == wanted.batch_stride);
}

std::vector<Message> Binding::messages(const std::vector<Transfer>& transfers) const {
  std::vector<Message> messages;
  for (const Transfer& transfer : transfers) {
    for (const Field& field : program_.format.fields(transfer.payload, transfer.place.store)) {
      const bool direct =
          transfer.place.store == Store::staging && needs_no_staging(field, transfer.region);
      const fj::Rows first =
          rows(transfer.payload, field.name, transfer.region, direct ? Place{} : transfer.place);
      const std::int64_t bytes =
          transfer.region.cells() * problem_.dimensions.batch * field.width * field.element_bytes;
      messages.push_back({transfer.peer, first.data, static_cast<std::size_t>(bytes)});
    }
  }
  return messages;
}

}  // namespace flashjit::distributed::detail
