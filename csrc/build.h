// One instruction set's kernels. setup.py gives each including file its own compiler flags.
//
// Everything here has internal linkage, and uses no function templates of the standard library: the linker
// would keep one copy of those, perhaps with instructions that the CPU lacks.
#pragma once

#include "batch_norm.h"
#include "channel.h"
#include "conv.h"
#include "fft.h"
#include "layer_norm.h"
#include "pixel_map.h"
#include "softmax.h"
#include "spectral.h"
#include "transpose.h"
#include "upsample.h"
#include "window.h"

#define OWINCA_ADDRESS(name, ...) &owinca::name,
#define OWINCA_BUILD {owinca::LANES, OWINCA_KERNELS(OWINCA_ADDRESS)}
