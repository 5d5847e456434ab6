#pragma once

#include <algorithm>
#include <cstddef>
#include <memory>
#include <vector>

#include "runtime/cpu/program.hpp"

namespace flashjit::detail::cpu {

constexpr Index round_up(Index value, Index multiple) {
  return (value + multiple - 1) / multiple * multiple;
}

/// Hands out a workspace in whole cache lines. Over null it only measures, so one piece of code
/// both sizes a workspace and lays it out.
class Arena {
 public:
  explicit Arena(void* workspace = nullptr) : base_(static_cast<std::byte*>(workspace)) {}

  template <class T>
  T* take(Index count) {
    T* memory = base_ != nullptr ? reinterpret_cast<T*>(base_ + used_) : nullptr;
    used_ += round_up(count * Index{sizeof(T)}, kLineBytes);
    return memory;
  }

  /// Rows are an odd number of lines apart; see kTileStride.
  Matrix matrix(Index rows, int width) {
    constexpr Index kLineFloats = kLineBytes / sizeof(float);
    const Index stride = round_up(width, kLineFloats) | kLineFloats;
    return {take<float>(rows * stride), stride};
  }

  [[nodiscard]] Index used() const { return used_; }

 private:
  static constexpr Index kLineBytes = 64;
  std::byte* base_;
  Index used_ = 0;
};

/// A `Worker` for each thread that takes part in a call, made when that thread first needs it. Its
/// member type `Scratch` takes its memory from an arena.
template <class Worker>
class Workers {
 public:
  Workers(const Program& program, Index max_tasks, Arena& arena)
      : program_(program), count_(std::min<Index>(program.pool->threads(), max_tasks)) {
    Arena measure;
    [[maybe_unused]] const typename Worker::Scratch scratch(program, measure);
    bytes_each_ = measure.used();
    memory_ = arena.take<std::byte>(count_ * bytes_each_);
  }

  /// Calls `body(worker, task)` for each task. `arguments` are the worker's, between the program
  /// and its scratch.
  template <class Body, class... Arguments>
  void run(Index num_tasks, const Body& body, const Arguments&... arguments) {
    workers_.resize(count_);
    program_.pool->run(num_tasks, [&](Index task, int number) {
      std::unique_ptr<Worker>& worker = workers_[number];
      if (!worker) {
        Arena arena(memory_ + number * bytes_each_);
        worker = std::make_unique<Worker>(program_, arguments...,
                                          typename Worker::Scratch(program_, arena));
      }
      body(*worker, task);
    });
  }

 private:
  const Program& program_;
  Index count_;
  Index bytes_each_ = 0;
  std::byte* memory_ = nullptr;
  std::vector<std::unique_ptr<Worker>> workers_;
};

}  // namespace flashjit::detail::cpu
