// Part of every library of CPU kernels: the names from which Python fills their arguments.
#include "../abi.h"

NORMOPS_DESCRIBE_ABI
