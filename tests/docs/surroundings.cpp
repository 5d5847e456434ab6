// For each C++ block of the manual: the names that it uses, and whether it gave what it must.
// test_examples.py writes the blocks to the .inc files, and names the one to run.
#include <flashjit/distributed.hpp>
#include <flashjit/explanation.hpp>
#include <flashjit/tune.hpp>

#include <algorithm>
#include <iostream>
#include <map>

#include "array.hpp"

namespace {

using namespace flashjit;
using Extents = std::vector<std::int64_t>;

const Engine& device() {
  static const Engine engine;
  return engine;
}

Array filled(const Extents& shape, double value = 0, DType dtype = bf16) {
  Array array(device(), dtype, shape);
  if (value != 0) array.fill(value);
  return array;
}

Array counting(const Extents& shape, int repeats = 1) {
  Array array(device(), DType::int32, shape);
  std::vector<double> values;
  for (int i = 0; i < array.tensor().num_elements(); ++i) values.push_back(i / repeats);
  array.assign(values);
  return array;
}

bool all_are(Array& array, double value) {
  return std::ranges::count(array.values(), value) == array.tensor().num_elements();
}

/// A small problem of random numbers, under the names that the fragments use.
struct Problem {
  Array random(std::int64_t length, int seed) {
    Array array = filled({1, length, 16, 128});
    array.randomise(seed);
    return array;
  }
  bool is_right(const Variant& variant) {
    const ForwardArguments on_host{queries.host(), keys.host(), values.host()};
    return check::Reference(variant, on_host).compare("out", result.host()).passed();
  }

  Shape shape;
  const Engine& engine = device();
  Array queries = random(shape.seq_q, 1), keys = random(shape.seq_k, 2);
  Array values = random(shape.seq_k, 3), result = random(shape.seq_q, 4);
  Array logs = filled({1, 16, shape.seq_q}, 0, fp32);
  Tensor q = queries.tensor(), k = keys.tensor(), v = values.tensor();
  Tensor out = result.tensor(), lse = logs.tensor();
  Buffer workspace = engine.allocate(64 << 20);
  Stream stream{};
};

struct Fragments : Problem {
  explicit Fragments(std::int64_t queries = 8, std::int64_t keys = 8)
      : Problem{{.heads = 16, .seq_q = queries, .seq_k = keys}} {}

  bool segments() {
    const Plan plan = engine.plan(Variant(), shape);
    const Array sums = filled({1, shape.seq_q, 16, 128}, 0, fp32);
    const Tensor sum = sums.tensor();
#include "cpp/segments-and-partial-results.cpp.inc"
    return is_right(Variant());
  }

  bool backward() {
    const Variant variant = Variant().score("score + bias[head, kv]");
    Array biases = filled({16, 8}, 0, fp32), bias_gradient = filled({16, 8}, 0, fp32);
    Array gradients[] = {random(8, 5), random(8, 6), random(8, 7), random(8, 8)};
    const Tensor bias = biases.tensor(), dbias = bias_gradient.tensor();
    const Tensor dout = gradients[0].tensor(), dq = gradients[1].tensor();
    const Tensor dk = gradients[2].tensor(), dv = gradients[3].tensor();
    engine.plan(variant, shape)
        .forward({.q = q, .k = k, .v = v, .out = out, .lse = lse, .inputs = {{"bias", bias}}},
                 workspace);
#include "cpp/backward.cpp.inc"
    const BackwardArguments on_host{.q = queries.host(),
                                    .k = keys.host(),
                                    .v = values.host(),
                                    .dout = gradients[0].host(),
                                    .inputs = {{"bias", biases.host()}},
                                    .dinputs = {{"bias", bias_gradient.host()}}};
    return check::Reference(variant, on_host).compare("d[bias]", bias_gradient.host()).passed();
  }

  bool lists() {
    Array all = filled({1, 1, 2, 3}, 0, DType::int32);
    all.assign({1, -1, 0, 0, 1, -1});
    void* chosen = all.tensor().data;
#include "sparse/from-c.cpp.inc"
    return is_right(Variant());
  }

  bool prepared() {
    const Plan plan = engine.plan(Variant().mask("same_document(document)"), shape);
    const Array documents = filled({8}, 0, DType::int32);
    const Tensor ids = documents.tensor();
#include "cpp/prepared-masks.cpp.inc"
    return is_right(Variant());
  }

  bool checking() {
    const Variant variant;
    const ForwardArguments arguments{.q = q, .k = k, .v = v, .out = out};
    engine.plan(variant, shape).forward(arguments, workspace);
#include "cpp/checking-results.cpp.inc"
    return comparison.passed();
  }

  bool tuning() {
    const Engine engine({.device = DeviceKind::cuda});
    const Variant variant;
    const PlanOptions options;
    const ForwardArguments forward_arguments{.q = q, .k = k, .v = v, .out = out};
#include "tuning/from-c.cpp.inc"
    plan.forward(forward_arguments, workspace);
    return report.wrong == 0 && is_right(variant);
  }

  bool one_rank() {
    const Engine engine({.device = DeviceKind::cuda});
    const Variant variant;
    const Shape whole_shape = shape;
    const auto id = distributed::make_unique_id();
    const int rank = 0, ranks = 1;
#include "distributed/from-c.cpp.inc"
    return is_right(variant);
  }
};

bool plan_then_run() {
  Array queries = filled({2, 1024, 16, 128}), result = filled({2, 1024, 16, 128});
  const Array ones = filled({2, 1024, 4, 128}, 1), logs = filled({2, 16, 1024}, 0, fp32);
  const Array documents = counting({1024}, 100);
  void *q_data = queries.tensor().data, *k_data = ones.tensor().data, *v_data = k_data;
  void *out_data = result.tensor().data, *lse_data = logs.tensor().data;
  void* ids = documents.tensor().data;
  const Stream stream{};
#include "cpp/plan-then-run.cpp.inc"
  return all_are(result, 1);
}

bool logging() {
#include "cpp/logging.cpp.inc"
  return true;
}

bool explaining() {
#include "cpp/explaining-a-call.cpp.inc"
  return report.tiles.work->visible_pairs == 4096 * 4097 / 2;
}

bool language() {
#include "language.cpp.inc"
  return variant.to_json() == same.to_json();
}

bool decoding() {
  using namespace dsl;
  const Engine& engine = device();
  const std::int64_t num_pages = 64;
  const Array keys = filled({num_pages, 16, 8, 128}), values = filled({num_pages, 16, 8, 128});
  const Array empty = filled({64}, 0, DType::int32), page_for_each = counting({64, 512}, 512);
  Array queries = filled({64, 1, 32, 128}), result = filled({64, 1, 32, 128});
  const Array ones = filled({64, 1, 8, 128}, 1);
  void *k_pages = keys.tensor().data, *v_pages = values.tensor().data;
  void *lengths = empty.tensor().data, *table = page_for_each.tensor().data;
  void *q_data = queries.tensor().data, *out_data = result.tensor().data;
  void *k_data = ones.tensor().data, *v_data = k_data;
  const Stream stream{};
#include "serving/from-c.cpp.inc"
  return all_are(result, 1);
}

bool appending() {
  const Engine& engine = device();
  const std::int64_t num_pages = 2;
  Array keys = filled({num_pages, 48, 8, 128}), values = filled({num_pages, 48, 8, 128});
  Array mapping = filled({3}, 0, DType::int64);
  mapping.assign({95, -1, 0});
  const Array ones = filled({3, 8, 128}, 1);
  void *k_pages = keys.tensor().data, *v_pages = values.tensor().data;
  void *k_data = ones.tensor().data, *v_data = k_data, *slots = mapping.tensor().data;
  const Stream stream{};
#include "serving/appending-and-merging.cpp.inc"
  return std::ranges::count(values.values(), 1) == 2 * 8 * 128 && keys.values().back() == 1;
}

bool merging() {
  const Engine& engine = device();
  const Array ones = filled({1, 2, 4, 8}, 1), threes = filled({1, 2, 4, 8}, 3);
  Array result = filled({1, 2, 4, 8});
  const Array zeros = filled({1, 4, 2}, 0, fp32), logs = filled({1, 4, 2}, 0, fp32);
  const Tensor prefix_out = ones.tensor(), own_out = threes.tensor(), out = result.tensor();
  const Tensor prefix_lse = zeros.tensor(), own_lse = prefix_lse, lse = logs.tensor();
  const Stream stream{};
#include "serving/appending-and-merging-2.cpp.inc"
  return all_are(result, 2);
}

bool decodes(const Variant& variant) {
  const Shape shape{.heads = 2, .kv_heads = 1, .seq_q = 4, .seq_k = 64};
  return device().plan(variant, shape, {.forward = false, .decode = true}).workspace_bytes() > 0;
}

bool speculation() {
  using namespace dsl;
#include "serving/masks-in-decoding.cpp.inc"
  return decodes(verify);
}

bool latent() {
  using namespace dsl;
#include "serving/mla.cpp.inc"
  return decodes(mla);
}

}  // namespace

int main(int, char** argv) {
  const std::map<std::string, bool (*)()> examples{
      {"cpp/plan-then-run", plan_then_run},
      {"cpp/segments-and-partial-results", [] { return Fragments(8, 2048).segments(); }},
      {"cpp/backward", [] { return Fragments().backward(); }},
      {"cpp/checking-results", [] { return Fragments().checking(); }},
      {"sparse/from-c", [] { return Fragments(256, 256).lists(); }},
      {"cpp/prepared-masks", [] { return Fragments().prepared(); }},
      {"cpp/explaining-a-call", explaining},
      {"cpp/logging", logging},
      {"distributed/from-c", [] { return Fragments(256, 256).one_rank(); }},
      {"language", language},
      {"serving/from-c", decoding},
      {"serving/appending-and-merging", appending},
      {"serving/appending-and-merging-2", merging},
      {"serving/masks-in-decoding", speculation},
      {"serving/mla", latent},
      {"tuning/from-c", [] { return Fragments(256, 256).tuning(); }}};
  try {
    return examples.at(argv[1])() ? 0 : 3;
  } catch (const PlatformError& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
