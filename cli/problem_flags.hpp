#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "flags.hpp"
#include "flashjit/engine.hpp"

namespace flashjit::cli {

/// The flags that describe a problem, which the commands share. What was not given is empty.
struct ProblemFlags {
  void declare(Flags& flags);

  std::optional<std::string> variant{}, dtype{}, layout{}, mask{}, score{}, softmax{};
  std::optional<std::int64_t> head_dim{}, value_head_dim{};
  std::optional<std::string> key_dtype{}, value_dtype{}, block_size{};
  std::optional<double> scale{}, dropout{};
  bool causal = false;
  bool sinks = false;
  bool max_score = false;
  bool values_in_keys = false;

  std::optional<std::int64_t> batch{}, heads{}, kv_heads{}, seq_q{}, seq_k{};
  std::optional<std::string> lengths{};

  std::optional<std::string> input{};
  std::vector<std::string> fills{}, scalars{};
  std::optional<std::int64_t> seed{}, listed{};

  std::optional<std::int64_t> page_size{}, splits{};
  std::optional<std::string> cache_lengths{}, rotary{};
  bool append = false;
  bool hold_queries = false;
  bool batch_invariant = false;

  bool backward = false;  ///< each command has its own way to ask for it, and for decoding
  bool decode = false;
  bool deterministic = false;
  std::optional<std::string> backward_form{}, kernels{};
  bool allow_tf32 = false;
  std::vector<std::string> gradients{}, config{};
};

struct DeviceFlags {
  void declare(Flags& flags);
  [[nodiscard]] EngineOptions options() const;

  std::optional<std::string> device;
  std::optional<std::int64_t> threads;
};

}  // namespace flashjit::cli
