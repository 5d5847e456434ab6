#pragma once

#include <initializer_list>
#include <random>
#include <vector>

namespace flashjit::test {

/// Unlike the standard distributions, it gives the same numbers with every standard library.
class Random {
 public:
  explicit Random(unsigned seed) : engine_(seed) {}

  /// Both ends are included.
  int between(int least, int greatest) {
    return least + static_cast<int>(engine_() % static_cast<unsigned>(greatest - least + 1));
  }
  bool one_in(int count) { return between(1, count) == 1; }
  template <class T>
  T pick(std::initializer_list<T> values) {
    return values.begin()[between(0, static_cast<int>(values.size()) - 1)];
  }
  template <class T>
  void shuffle(std::vector<T>& values) {
    for (int i = static_cast<int>(values.size()) - 1; i > 0; --i) {
      std::swap(values[i], values[between(0, i)]);
    }
  }

 private:
  std::mt19937 engine_;
};

}  // namespace flashjit::test
