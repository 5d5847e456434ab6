#include <doctest/doctest.h>

#include "support/file.hpp"
#include "tests/fuzz/targets.hpp"

namespace flashjit::fuzz {
namespace {

TEST_CASE("the seeds and the past findings are read or refused, as their names say") {
  for (const Target& target : targets()) {
    const std::string folder = FLASHJIT_CORPUS "/" + std::string(target.name) + "/";
    const std::vector<std::string> paths = detail::matching_paths(folder, "*");
    CHECK_MESSAGE(paths.size() >= 2, folder);
    for (const std::string& path : paths) {
      INFO(path);
      CHECK(target.accepts(detail::read_file(path).value()) != path.starts_with(folder + "bad-"));
    }
  }
}

}  // namespace
}  // namespace flashjit::fuzz
