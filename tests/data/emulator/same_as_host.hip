// Runs each expression on the GPU and on the host, for seeded random bits. Prints what differs.
#include <hip/hip_runtime.h>

#include <bit>
#include <cstdint>
#include <cstdio>
#include <random>

using u32 = std::uint32_t;
using u64 = std::uint64_t;
using i32 = std::int32_t;
using i64 = std::int64_t;
constexpr int kCases = 4096;

struct Case {
  u64 a, b, c, result;
};

template <class T>
__host__ __device__ T as(u64 bits) {
  T value;
  __builtin_memcpy(&value, &bits, sizeof value);
  return value;
}

template <class T, class Function>
__host__ __device__ u64 apply(Function function, const Case& one) {
  const auto result = function(as<T>(one.a), as<T>(one.b), as<T>(one.c));
  u64 bits = 0;
  if (result == result) __builtin_memcpy(&bits, &result, sizeof result);  // Every NaN counts as 0.
  return bits;
}

template <class T, class Function>
__global__ void run(Function function, Case* cases) {
  Case& one = cases[blockIdx.x * blockDim.x + threadIdx.x];
  one.result = apply<T>(function, one);
}

int compared = 0, different = 0;

template <class T, class Function>
void compare(const char* text, Function function) {
  static std::mt19937_64 random(0);
  Case* cases;
  if (hipHostMalloc(&cases, kCases * sizeof(Case))) std::abort();
  // Half of the numbers are short, so that small values and equal ones occur.
  const auto next = [] { return random() >> (random() & 1 ? random() % 64 : 0); };
  for (int n = 0; n < kCases; n++) cases[n] = {next(), next(), next(), 0};
  run<T><<<kCases / 128, 128>>>(function, cases);
  if (hipDeviceSynchronize()) std::abort();
  int wrong = 0;
  for (int n = 0; n < kCases; n++) wrong += cases[n].result != apply<T>(function, cases[n]);
  if (wrong) std::printf("%s: %d of %d differ\n", text, wrong, kCases);
  compared++;
  different += wrong > 0;
}

#define COMPARE(T, expression) \
  compare<T>(#T ": " #expression, [] __host__ __device__(T a, T b, T c) { return expression; })

#define INTEGERS(T)                             \
  COMPARE(T, T(a * b + c));                     \
  COMPARE(T, T(a - b - c));                     \
  COMPARE(T, T(a / (b > 0 ? b : 1)));           \
  COMPARE(T, T(a % (b > 0 ? b : 1)));           \
  COMPARE(T, T(a >> (b & (8 * sizeof a - 1)))); \
  COMPARE(T, T(a << (b & (8 * sizeof a - 1)))); \
  COMPARE(T, T((a & b) | (~a & c)));            \
  COMPARE(T, a < b ? a : b >= c ? b : c);       \
  COMPARE(T, float(a));                         \
  COMPARE(T, double(a))

#define FLOATS(T)                        \
  COMPARE(T, T(a + b));                  \
  COMPARE(T, T(-a * b));                 \
  COMPARE(T, a < b ? c : a);             \
  COMPARE(T, a != b && !(b >= c));       \
  COMPARE(T, float(a));                  \
  COMPARE(T, a > T(-1000) && a < T(1000) ? int(a) : 0)

int main() {
  INTEGERS(std::uint16_t);
  INTEGERS(std::int16_t);
  INTEGERS(u32);
  INTEGERS(i32);
  INTEGERS(u64);
  INTEGERS(i64);
  FLOATS(_Float16);
  FLOATS(float);
  FLOATS(double);
  COMPARE(u32, __builtin_popcount(a) + __builtin_clz(b | 1) + __builtin_ctz(c | 1U << 31));
  COMPARE(u32, __builtin_bitreverse32(a) ^ __builtin_bswap32(b) ^ __builtin_rotateleft32(a, c));
  COMPARE(u32, u32(u64{a} * b >> 32));
  COMPARE(float, a / b);
  COMPARE(float, __builtin_fmaf(a, b, c));
  COMPARE(float, __builtin_sqrtf(a));
  COMPARE(float, __builtin_floorf(a) - __builtin_rintf(b));
  COMPARE(float, _Float16(a));
  COMPARE(float, float(__bf16(a)));
  COMPARE(double, a / b);
  std::printf("%d of %d expressions differ\n", different, compared);
}
