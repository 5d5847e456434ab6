// What a program needs from mpirun, srun or torchrun to open a NCCL communicator, without linking
// MPI. A program that has MPI would broadcast the id with MPI_Bcast instead.
#pragma once

#include <flashjit/distributed.hpp>
#include <flashjit/error.hpp>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <initializer_list>
#include <optional>
#include <string>
#include <thread>

namespace launch {

inline std::optional<int> first_variable(std::initializer_list<const char*> names) {
  for (const char* name : names) {
    if (const char* value = std::getenv(name)) return std::stoi(value);
  }
  return std::nullopt;
}

struct Process {
  int rank =
      first_variable({"RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID"}).value_or(0);
  int ranks = first_variable({"WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_NTASKS"})
                  .value_or(1);
  /// The rank within its node, which is also its GPU.
  int gpu = first_variable(
                {"LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID"})
                .value_or(0);
};

/// Hands rank 0's id to the others through a new file that all of them can see. Keep it until the
/// communicator is made; the file is then removed.
class SharedId {
 public:
  SharedId(const std::string& path, int rank) {
    if (rank == 0) {
      publish(path);
    } else {
      await(path);
    }
  }
  SharedId(const SharedId&) = delete;
  SharedId& operator=(const SharedId&) = delete;
  ~SharedId() {
    if (!published_.empty()) std::remove(published_.c_str());
  }

  [[nodiscard]] const flashjit::distributed::UniqueId& get() const { return id_; }

 private:
  char* bytes() { return reinterpret_cast<char*>(id_.data()); }

  void publish(const std::string& path) {
    if (std::ifstream(path))
      throw flashjit::InvalidArgument(path + " exists; the id needs a new file");
    id_ = flashjit::distributed::make_unique_id();
    if (!std::ofstream(path, std::ios::binary).write(bytes(), std::ssize(id_)).flush()) {
      std::remove(path.c_str());
      throw flashjit::PlatformError("cannot write the id to " + path);
    }
    published_ = path;
  }

  void await(const std::string& path) {
    const auto end = std::chrono::steady_clock::now() + std::chrono::minutes(2);
    while (!std::ifstream(path, std::ios::binary).read(bytes(), std::ssize(id_))) {
      if (std::chrono::steady_clock::now() > end) {
        throw flashjit::PlatformError("rank 0 has not written its id to " + path);
      }
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
    }
  }

  flashjit::distributed::UniqueId id_{};
  std::string published_;
};

}  // namespace launch
