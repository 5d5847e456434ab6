#include "fill.hpp"

#include "flags.hpp"
#include "flashjit/check.hpp"

namespace flashjit::cli {
namespace {

constexpr std::int64_t kMaxExtent = 1 << 28;

HostTensor list_of(DType dtype, const std::vector<double>& values) {
  for (const DType candidate : {dtype, DType::int64}) {
    HostTensor tensor = tensor_of(candidate, {std::ssize(values)}, values);
    if (is_floating(candidate) || check::read(tensor.view()) == values) return tensor;
  }
  return tensor_of(fp32, {std::ssize(values)}, values);
}

}  // namespace

HostTensor tensor_by_rule(const Input& input, std::string_view rule, std::uint64_t seed) {
  const std::size_t colon = rule.find(':');
  const std::size_t kind = parse_choice("the rule of --fill " + input.name(), rule.substr(0, colon),
                                        {"normal", "values", "runs"});
  const std::string what = "a number of --fill " + input.name();
  const std::string_view list = colon == std::string_view::npos ? "" : rule.substr(colon + 1);
  if (kind == 0) {
    HostTensor tensor{is_floating(input.dtype()) ? input.dtype() : fp32};
    for (const std::string& size : split(list, 'x')) {
      tensor.shape.push_back(within(what, parse_integer(what, size), 1, kMaxExtent));
    }
    fill_random(tensor, input.name(), seed);
    return tensor;
  }
  std::vector<double> values;
  double run = 0;
  for (const std::string& item : split(list, ',')) {
    if (kind == 1) {
      values.push_back(parse_real(what, item));
    } else {
      values.insert(values.end(), within(what, parse_integer(what, item), 1, kMaxExtent), run++);
    }
  }
  return list_of(input.dtype(), values);
}

void fill_random(HostTensor& tensor, std::string_view name, std::uint64_t seed) {
  for (const unsigned char c : name) seed = seed * 1000003 + c;
  tensor.allocate();
  check::fill_normal(tensor.view(), seed);
}

}  // namespace flashjit::cli
