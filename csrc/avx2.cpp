#include "build.h"

const owinca::Kernels owinca::avx2 = OWINCA_BUILD;
