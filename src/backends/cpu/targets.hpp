// The instruction sets that vector code is compiled for. Include this before any Highway header.
#pragma once

// AVX-512, AVX2, SSE4, NEON and the baseline remain. Later flavours of AVX-512 and NEON add nothing for fp32, and
// vectors of unknown length cannot be kept in arrays. Better targets have lower bits, so the ranges also cover those
// that only newer versions of Highway name.
#define HWY_DISABLED_TARGETS ((HWY_AVX3 - 1) | HWY_SSSE3 | (HWY_NEON - (2LL << HWY_HIGHEST_TARGET_BIT_X86)) | HWY_RVV)
