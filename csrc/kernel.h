// What a native kernel looks like from outside. The fast path needs no more than this, and abi.h has the arguments.
#pragma once

#define NORMOPS_EXPORT extern "C" __attribute__((visibility("default")))

namespace normops {

// Returns null, or a message that stays valid until the thread's next call.
using Kernel = const char* (*)(const void* words, void* stream, int device);

}  // namespace normops
