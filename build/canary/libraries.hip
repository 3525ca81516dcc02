// One small header of each ROCm library that vLLM includes, so that the canary stage can see in
// which folder the compilers find that library. This file compiles even with the wrong headers.
#if __has_include(<hip/hip_version.h>)
#include <hip/hip_version.h>
#endif
#if __has_include(<hipblas/hipblas-version.h>)
#include <hipblas/hipblas-version.h>
#endif
#if __has_include(<hipblaslt/hipblaslt-version.h>)
#include <hipblaslt/hipblaslt-version.h>
#endif
#if __has_include(<hipcub/hipcub_version.hpp>)
#include <hipcub/hipcub_version.hpp>
#endif
#if __has_include(<hipsolver/internal/hipsolver-version.h>)
#include <hipsolver/internal/hipsolver-version.h>
#endif
#if __has_include(<hipsparse/hipsparse-version.h>)
#include <hipsparse/hipsparse-version.h>
#endif
#if __has_include(<rocblas/internal/rocblas-version.h>)
#include <rocblas/internal/rocblas-version.h>
#endif
#if __has_include(<rocprim/rocprim_version.hpp>)
#include <rocprim/rocprim_version.hpp>
#endif
#if __has_include(<thrust/rocthrust_version.hpp>)
#include <thrust/rocthrust_version.hpp>
#endif
