// What tests/python/support/simulator.py calls. All else reaches the card through the driver.
#include "tests/driver/mock.h"
#include "tests/simulator/card.h"

using namespace moiety::simulator;

namespace {

Card* card = nullptr;  // never destroyed: memory is still given up while the process ends
thread_local std::string answer;

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

void simulator_start(const char* name, int architecture, int sms, int shared_per_block, int shared_per_sm,
                     int l2_bytes, double clock_hz, double memory_bytes_per_second) {
  const u32 threads_per_sm = architecture == 75                             ? 1024
                             : architecture % 10 == 0 && architecture < 120 ? 2048
                                                                            : 1536;
  card = new Card({static_cast<u32>(sms), threads_per_sm, static_cast<u32>(shared_per_sm)});
  moiety::mock::attach(*card);
  moiety::mock::add_gpu({name, architecture, sms, shared_per_block, shared_per_sm, l2_bytes, clock_hz,
                         memory_bytes_per_second});
}

void simulator_adopt(u64 address, u64 bytes) { card->adopt(address, bytes); }
void simulator_give_up(u64 address) { card->give_up(address); }
void simulator_set_timing(u64 number) { card->set_timing(Timing(number)); }
int simulator_set_most_steps(int steps) { return card->set_most_steps(steps); }
void simulator_set_edit(Card::Edit edit) { card->set_edit(edit); }
void simulator_set_tritons_rules(bool holds) { card->set_rules(holds ? Rules::tritons : Rules::isa); }
void simulator_set_capturing(bool captures) { card->set_capturing(captures); }
int simulator_take_captured() { return card->take_captured(); }
void simulator_replay(int number) { card->replay(number); }
const char* simulator_take_forms() { return (answer = card->take_forms()).c_str(); }

// The fault, or null.
const char* simulator_synchronize() try {
  card->synchronize();
  return nullptr;
} catch (const Fault& fault) {
  return (answer = fault.what()).c_str();
}

}  // extern "C"
#pragma GCC visibility pop
