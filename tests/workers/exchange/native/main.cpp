// Runs the native test that its argument names.
#include <map>

#include "rig.h"

int main(int count, char** arguments) {
  const std::map<std::string, void (*)()> tests = {
      {"traffic", rig::test_traffic},
      {"fuzzed_calls", rig::test_fuzzed_calls},
      {"fuzzed_replies", rig::test_fuzzed_replies},
      {"fuzzed_shared_calls", rig::test_fuzzed_shared_calls},
      {"cut_streams", rig::test_cut_streams},
      {"stopped_senders", rig::test_stopped_senders},
  };
  CHECK(count == 2);
  tests.at(arguments[1])();
}
