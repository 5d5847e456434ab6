#pragma once

#include <bit>

#include "tests/distributed/helpers.hpp"
#include "tests/support/problem.hpp"

namespace flashjit::test {

/// One rank's part of a `bshd` problem with sinks, in guarded and poisoned memory of its own.
class Rank {
  using Members = std::initializer_list<Array Problem::*>;

 public:
  Rank(const Problem& whole, const distributed::Communicator& communicator,
       distributed::Options options)
      : whole_(whole),
        communicator_(communicator),
        plan(communicator, whole.variant, shape_of(whole), with_backward(std::move(options))),
        own(whole.variant, own_description()) {
    whole.upload();
    own.sinks.set(whole.sinks.values());
    own.upload();
    for (const auto tensor : Members{&Problem::q, &Problem::k, &Problem::v, &Problem::dout}) {
      distributed::shard(engine(), plan.query_tokens(), 1, (whole.*tensor).device(),
                         (own.*tensor).device());
    }
  }

  void forward() const {
    launch(&distributed::Plan::forward, Pass::forward, own.forward_arguments());
  }
  void backward() const {
    launch(&distributed::Plan::backward, Pass::backward, own.backward_arguments());
  }

  /// Replaces the rank's tokens in the whole problem's results, and dsinks by the sum of the
  /// shares.
  void return_results() const {
    for (const auto tensor :
         Members{&Problem::out, &Problem::lse, &Problem::dq, &Problem::dk, &Problem::dv}) {
      distributed::unshard(engine(), plan.query_tokens(), tensor == &Problem::lse ? 2 : 1,
                           (own.*tensor).device(), (whole_.*tensor).device());
      engine().synchronize();
      (whole_.*tensor).fetch();
    }
    own.dsinks.fetch();
    std::vector<std::int64_t> bits;
    for (const double share : own.dsinks.values())
      bits.push_back(std::bit_cast<std::int64_t>(share));
    const std::vector<std::int64_t> all = communicator_.all_gather(bits);
    std::vector<double> sums(bits.size());
    for (std::size_t i = 0; i < all.size(); ++i)
      sums[i % sums.size()] += std::bit_cast<double>(all[i]);
    whole_.dsinks.set(sums);
  }

 private:
  static Shape shape_of(const Problem& problem) {
    const Description& d = problem.description;
    return {d.batch, d.heads, d.kv_heads, d.seq_q};
  }
  static distributed::Options with_backward(distributed::Options options) {
    options.plan.backward = true;
    return options;
  }
  [[nodiscard]] Description own_description() const {
    Description description = whole_.description;
    description.seq_q = 0;
    for (const auto& [begin, end] : plan.query_tokens()) description.seq_q += end - begin;
    description.seq_k = description.seq_q;
    return description;
  }
  template <class Call, class Arguments>
  void launch(Call call, Pass pass, const Arguments& arguments) const {
    const GuardedBuffer workspace(engine(), plan.workspace_bytes(pass));
    (plan.*call)(arguments, workspace.memory(), nullptr);
    engine().synchronize();
    CHECK(workspace.guards_intact());
  }

  const Problem& whole_;
  distributed::Communicator communicator_;

 public:
  const distributed::Plan plan;
  const Problem own;
};

/// Checks this rank's results under every schedule. The other tokens keep one device's results.
inline void verify_rank(const distributed::Communicator& communicator,
                        const Description& description) {
  Problem whole(Variant{}.head_dim(64).mask(dsl::causal()).sinks(true), description);
  const check::Reference reference = whole.reference();
  whole.forward();
  whole.backward();
  for (const Schedule schedule : kSchedules) {
    INFO(name_of(schedule), " at rank ", communicator.rank(), " of ", communicator.ranks());
    const Rank rank(whole, communicator, {.schedule = schedule});
    rank.forward();
    rank.backward();
    rank.return_results();
    whole.check_results(reference);
  }
}

}  // namespace flashjit::test
