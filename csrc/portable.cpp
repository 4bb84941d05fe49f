#include "build.h"

const owinca::Kernels owinca::portable = OWINCA_BUILD;
