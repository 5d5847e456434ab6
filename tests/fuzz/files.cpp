// The targets that read their input from a file: safetensors, and the files of a cache.

#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>

#include "cache/store.hpp"
#include "cli/safetensors.hpp"
#include "flashjit/cache.hpp"
#include "flashjit/check.hpp"
#include "runtime/tuning/choices.hpp"
#include "support/fail.hpp"
#include "tests/fuzz/targets.hpp"

namespace flashjit::fuzz {
namespace {

using namespace detail;
namespace fs = std::filesystem;

/// Each target keeps its files in a folder under this one, which goes when the process ends.
class Scratch {
 public:
  static std::string folder(std::string_view name) {
    static const Scratch scratch;
    const fs::path path = fs::path(scratch.path_) / name;
    fs::create_directories(path / "kernels-v1");
    return path;
  }

 private:
  Scratch() { require(mkdtemp(path_.data()) != nullptr, "a temporary folder can be made"); }
  ~Scratch() { fs::remove_all(path_); }

  std::string path_ = fs::temp_directory_path() / "flashjit-fuzz-XXXXXX";
};

/// The product's own writers sync, which would take most of the time.
void put(const std::string& path, std::string_view bytes) {
  fs::remove(path);
  std::ofstream(path, std::ios::binary).write(bytes.data(), std::ssize(bytes));
}

}  // namespace

void safetensors(std::string_view bytes) {
  static const std::string path = Scratch::folder("tensors") + "/in.safetensors";
  put(path, bytes);
  std::string data;
  for (const auto& [name, tensor] : cli::read_safetensors(path)) {
    require(tensor.data.size() == tensor.bytes(), "a tensor has the bytes that its shape needs");
    require(std::ssize(check::read(tensor.view())) == tensor.view().num_elements(),
            "every element can be read");
    data.append(tensor.data.begin(), tensor.data.end());
  }
  std::uint64_t header = 0;
  std::memcpy(&header, bytes.data(), sizeof header);
  require(sizeof header + header + data.size() == bytes.size(), "the tensors are the whole file");
}

void tuning(std::string_view bytes) {
  static const std::string folder = Scratch::folder("tuning");
  put(tuning_path(folder), bytes);
  const CacheContents contents = inspect_cache(folder);
  for (const std::string& problem : contents.problems) require_readable(problem);
  // Whatever is wrong with the database, planning goes on.
  const Request request{Variant().mask("causal"), {.backward = true, .decode = true}};
  try {
    (void)tuned_options(tuning_path(folder), "NVIDIA H100 80GB HBM3", request,
                        {2, 8, 2, 4096, 4096});
  } catch (const InvalidArgument& refusal) {
    require(false, std::string("the database cannot stop a plan: ") + refusal.what());
  }
  if (!contents.problems.empty()) fail("{}", contents.problems.front());
}

void cache(std::string_view bytes) {
  static const Store store(Scratch::folder("cache"));
  constexpr CacheKey kKey{0x0123456789abcdef, 0xfedcba9876543210};
  // No mutation gets past the checksum, so the bytes also serve as the fields of a sound entry.
  constexpr CacheKey kSoundKey{1, 2};
  const std::string text(bytes);
  put(store.path_of(kSoundKey),
      encode_entry(kSoundKey, {text, text.substr(text.size() / 2), text}));
  put(store.path_of(kKey), bytes);
  put(store.warmed_list_path(), bytes);
  const std::optional<CacheEntry> sound = store.read(kSoundKey);
  require(sound && sound->binary == bytes && sound->log == bytes, "an entry round-trips");
  require(inspect_cache(store.directory()).kernels.size() >= 2, "both entries are listed");

  const std::optional<CacheEntry> entry = decode_entry(kKey, bytes);
  if (!entry) fail("the entry is a miss");
  require(encode_entry(kKey, *entry) == bytes, "an entry has only one encoding");
}

}  // namespace flashjit::fuzz
