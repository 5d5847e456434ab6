#pragma once

#include <span>
#include <string>
#include <string_view>

#include "generator/config.hpp"

namespace flashjit::detail {

constexpr std::int64_t kFewRows = 16;      // in decoding, one warp can hold them all
constexpr std::int64_t kFewKeys = 176;     // one tile can hold them all
constexpr std::int64_t kShortKeys = 2048;  // up to here an item's ends weigh as much as its middle
constexpr std::int64_t kLongKeys = 8192;   // from here on they hardly count

constexpr int round_up(int value, int multiple) {
  return (value + multiple - 1) / multiple * multiple;
}

/// All that the defaults depend on, besides head sizes and types.
struct Workload {
  std::int64_t queries, keys;  ///< in a typical sequence
  /// In decoding: a typical request's queries times the heads in a group.
  std::int64_t packed_rows;
  bool grouped;  ///< query heads share a KV head
  bool packed;
  bool masked;
  bool banded;  ///< the band is all of the mask
  bool sparse;  ///< a query may see few keys however long the sequence is
  bool busy;    ///< each score costs more than its exponential, in time and in registers
  bool capped;  ///< the score function has a tanh, which doubles the special-function unit's work
};

/// The members of a kernel's `struct Config`.
class Constants {
 public:
  void type(std::string_view name, DType value);
  void number(std::string_view name, int value);
  void flag(std::string_view name, bool value);
  [[nodiscard]] const std::string& text() const { return text_; }

 private:
  std::string text_;
};

/// A family's part of a kernel's source.
struct Algorithm {
  std::string header;  ///< the template that holds it
  std::string entry;   ///< the function that the entry point calls
  Constants constants{};
  std::map<std::string, std::string> generated_headers{};
};

/// One set of attention templates: what they can do, and what is fastest.
class Family {
 public:
  virtual ~Family() = default;

  /// Whether the backward pass takes the fused form. Refuses a form that cannot be had.
  [[nodiscard]] virtual bool fuses(const KernelConfig& config, const Workload& work,
                                   const PlanOptions& options) const = 0;
  /// `config` with its default settings.
  [[nodiscard]] virtual KernelConfig choose(KernelConfig config, const Workload& work,
                                            const PlanOptions& options) const = 0;
  [[nodiscard]] virtual std::span<const Setting> settings() const = 0;
  /// Refuses a configuration that it cannot run.
  [[nodiscard]] virtual Resources resources(const KernelConfig& config) const = 0;
  [[nodiscard]] virtual Algorithm algorithm(const KernelConfig& config) const = 0;
};

/// templates/hopper/: TMA, `wgmma` and warps with roles, for sm_90a only.
const Family& hopper_family();
/// templates/portable/: `cp.async`, `ldmatrix` and `mma.sync`, for sm_80 and all since.
const Family& portable_family();

}  // namespace flashjit::detail
