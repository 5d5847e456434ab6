#include "mock/process.hpp"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstring>

namespace fj::harness {

Outcome run_process(const std::vector<std::string>& command, const std::string& folder) {
  std::vector<char*> words;
  words.reserve(command.size() + 1);
  for (const std::string& word : command) words.push_back(const_cast<char*>(word.c_str()));
  words.push_back(nullptr);

  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) return {false, std::strerror(errno)};
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO);
  posix_spawn_file_actions_adddup2(&actions, ends[1], STDERR_FILENO);
  posix_spawn_file_actions_addchdir_np(&actions, folder.c_str());
  pid_t child = 0;
  const int error = posix_spawnp(&child, words[0], &actions, nullptr, words.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  close(ends[1]);

  std::string output;
  std::array<char, 4096> piece{};
  for (ssize_t count = 0;
       (count = TEMP_FAILURE_RETRY(read(ends[0], piece.data(), piece.size()))) > 0;) {
    output.append(piece.data(), count);
  }
  close(ends[0]);
  if (error != 0) return {false, command[0] + ": " + std::strerror(error)};
  int status = -1;
  TEMP_FAILURE_RETRY(waitpid(child, &status, 0));
  return {status == 0, output};
}

}  // namespace fj::harness
