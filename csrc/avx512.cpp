#include "build.h"

const owinca::Kernels owinca::avx512 = OWINCA_BUILD;
