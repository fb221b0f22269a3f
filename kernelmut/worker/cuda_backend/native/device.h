// Gives device code under NVRTC the names that PyTorch's headers give it under nvcc.
// A name that is missing here only costs a full build. One that means something else here would be a bug.
// libcu++ is not used, since under NVRTC its int64_t is another type.

using int8_t = signed char;
using int16_t = short;
using int32_t = int;
using int64_t = long;
using uint8_t = unsigned char;
using uint16_t = unsigned short;
using uint32_t = unsigned;
using uint64_t = unsigned long;
using intptr_t = long;
using uintptr_t = unsigned long;
using ssize_t = long;
using uint = unsigned;

#define FLT_MAX 0x1.fffffep127f
#define FLT_MIN 0x1p-126f
#define FLT_EPSILON 0x1p-23f
#define DBL_MAX 0x1.fffffffffffffp1023
#define DBL_MIN 0x1p-1022
#define DBL_EPSILON 0x1p-52
#define INT_MAX 2147483647
#define INT_MIN (-INT_MAX - 1)
#define UINT_MAX 4294967295U
#define LONG_MAX 9223372036854775807L
#define LONG_MIN (-LONG_MAX - 1)
#define LLONG_MAX 9223372036854775807LL
#define LLONG_MIN (-LLONG_MAX - 1)
#define INT32_MAX INT_MAX
#define INT32_MIN INT_MIN
#define INT64_MAX LONG_MAX
#define INT64_MIN LONG_MIN
#define INFINITY __builtin_bit_cast(float, 0x7f800000u)
#define HUGE_VALF INFINITY
#define HUGE_VAL double(INFINITY)
#define NAN __builtin_bit_cast(float, 0x7fc00000u)
#define M_E 2.7182818284590452354
#define M_LOG2E 1.4426950408889634074
#define M_LN2 0.69314718055994530942
#define M_PI 3.14159265358979323846
#define M_PI_2 1.57079632679489661923
#define M_1_PI 0.31830988618379067154
#define M_2_PI 0.63661977236758134308
#define M_2_SQRTPI 1.12837916709551257390
#define M_SQRT2 1.41421356237309504880
#define M_SQRT1_2 0.70710678118654752440

namespace kernelmut {
template <class T>
struct Number {};
template <class T>
struct Integer {};
#define KERNELMUT_NUMBER(T) \
    template <>             \
    struct Number<T> { using type = double; };
#define KERNELMUT_INTEGER(T) \
    KERNELMUT_NUMBER(T)      \
    template <>              \
    struct Integer<T> { using type = double; };
KERNELMUT_NUMBER(float) KERNELMUT_NUMBER(double) KERNELMUT_INTEGER(bool) KERNELMUT_INTEGER(char)
KERNELMUT_INTEGER(int8_t) KERNELMUT_INTEGER(short) KERNELMUT_INTEGER(int) KERNELMUT_INTEGER(long)
KERNELMUT_INTEGER(uint8_t) KERNELMUT_INTEGER(uint16_t) KERNELMUT_INTEGER(unsigned) KERNELMUT_INTEGER(uint64_t)
KERNELMUT_INTEGER(long long) KERNELMUT_INTEGER(unsigned long long)
}  // namespace kernelmut

// <cmath> computes in double unless every argument is a float. NVRTC's own overloads would take
// pow(x, 2) in float, so these names become macros.
#define KERNELMUT_BINARY(name)                                                                 \
    inline __device__ float kernelmut_##name(float a, float b) { return name##f(a, b); }       \
    inline __device__ double kernelmut_##name(double a, double b) { return name(a, b); }       \
    template <class A, class B, class = typename kernelmut::Number<B>::type>                   \
    __device__ typename kernelmut::Number<A>::type kernelmut_##name(A a, B b) {                \
        return name(double(a), double(b));                                                     \
    }                                                                                          \
    namespace std { using ::kernelmut_##name; }
KERNELMUT_BINARY(pow) KERNELMUT_BINARY(fmax) KERNELMUT_BINARY(fmin) KERNELMUT_BINARY(fmod)
KERNELMUT_BINARY(atan2) KERNELMUT_BINARY(hypot) KERNELMUT_BINARY(copysign) KERNELMUT_BINARY(fdim)
KERNELMUT_BINARY(remainder) KERNELMUT_BINARY(nextafter)
#define pow(...) kernelmut_pow(__VA_ARGS__)
#define fmax(...) kernelmut_fmax(__VA_ARGS__)
#define fmin(...) kernelmut_fmin(__VA_ARGS__)
#define fmod(...) kernelmut_fmod(__VA_ARGS__)
#define atan2(...) kernelmut_atan2(__VA_ARGS__)
#define hypot(...) kernelmut_hypot(__VA_ARGS__)
#define copysign(...) kernelmut_copysign(__VA_ARGS__)
#define fdim(...) kernelmut_fdim(__VA_ARGS__)
#define remainder(...) kernelmut_remainder(__VA_ARGS__)
#define nextafter(...) kernelmut_nextafter(__VA_ARGS__)

template <class A, class B, class C, class = typename kernelmut::Number<B>::type,
          class = typename kernelmut::Number<C>::type>
__device__ typename kernelmut::Number<A>::type fma(A a, B b, C c) {
    return fma(double(a), double(b), double(c));
}

#define KERNELMUT_UNARY(name) \
    template <class T>        \
    __device__ typename kernelmut::Integer<T>::type name(T x) { return name(double(x)); }
KERNELMUT_UNARY(sqrt) KERNELMUT_UNARY(exp) KERNELMUT_UNARY(log) KERNELMUT_UNARY(log2)
KERNELMUT_UNARY(ceil) KERNELMUT_UNARY(floor) KERNELMUT_UNARY(fabs)

namespace std {
using ::int8_t, ::int16_t, ::int32_t, ::int64_t, ::uint8_t, ::uint16_t, ::uint32_t, ::uint64_t;
using ::size_t, ::ptrdiff_t, ::intptr_t, ::uintptr_t;
using ::abs, ::fabs, ::ceil, ::floor, ::round, ::trunc, ::rint, ::fma;
using ::exp, ::exp2, ::expm1, ::log, ::log2, ::log10, ::log1p, ::sqrt, ::erf, ::erfc;
using ::sin, ::cos, ::tan, ::sinh, ::cosh, ::tanh, ::atan, ::isnan, ::isinf, ::isfinite;

template <class T>
__device__ constexpr const T& max(const T& a, const T& b) {
    return a < b ? b : a;
}
template <class T>
__device__ constexpr const T& min(const T& a, const T& b) {
    return b < a ? b : a;
}

template <class A, class B>
struct is_same {
    static constexpr bool value = false;
};
template <class T>
struct is_same<T, T> {
    static constexpr bool value = true;
};
template <class A, class B>
constexpr bool is_same_v = is_same<A, B>::value;

template <class T>
struct numeric_limits;
#define KERNELMUT_LIMITS(T, least, most, most_negative, step, infinite, not_a_number) \
    template <>                                                                       \
    struct numeric_limits<T> {                                                        \
        static __device__ constexpr T min() { return least; }                         \
        static __device__ constexpr T max() { return most; }                          \
        static __device__ constexpr T lowest() { return most_negative; }              \
        static __device__ constexpr T epsilon() { return step; }                      \
        static __device__ constexpr T infinity() { return infinite; }                 \
        static __device__ constexpr T quiet_NaN() { return not_a_number; }            \
    };
KERNELMUT_LIMITS(float, FLT_MIN, FLT_MAX, -FLT_MAX, FLT_EPSILON, INFINITY, NAN)
KERNELMUT_LIMITS(double, DBL_MIN, DBL_MAX, -DBL_MAX, DBL_EPSILON, INFINITY, NAN)
KERNELMUT_LIMITS(int, INT_MIN, INT_MAX, INT_MIN, 0, 0, 0)
KERNELMUT_LIMITS(long, LONG_MIN, LONG_MAX, LONG_MIN, 0, 0, 0)
}  // namespace std

// This part doubles the time of a compilation, so it is left out where it is not used.
#ifdef KERNELMUT_HALF_TYPES
#include <cuda_bf16.h>
#include <cuda_fp16.h>

// PyTorch's half types compute in float. A result keeps the half type unless the other operand is a wider float.
#define KERNELMUT_OPERATOR(Half, op)                                                                      \
    inline __device__ Half operator op(const Half& a, const Half& b) { return float(a) op float(b); }      \
    inline __device__ Half& operator op##=(Half& a, const Half& b) { return a = a op b; }                  \
    inline __device__ float operator op(Half a, float b) { return float(a) op b; }                         \
    inline __device__ float operator op(float a, Half b) { return a op float(b); }                         \
    inline __device__ float& operator op##=(float& a, const Half& b) { return a op##= float(b); }         \
    inline __device__ double operator op(Half a, double b) { return double(a) op b; }                      \
    inline __device__ double operator op(double a, Half b) { return a op double(b); }                      \
    inline __device__ Half operator op(Half a, int b) { return a op Half(b); }                             \
    inline __device__ Half operator op(int a, Half b) { return Half(a) op b; }                             \
    inline __device__ Half operator op(Half a, int64_t b) { return a op Half(b); }                         \
    inline __device__ Half operator op(int64_t a, Half b) { return Half(a) op b; }

#define KERNELMUT_HALF_TYPE(Half, Native, narrow, widen)                                       \
    struct alignas(2) Half {                                                                   \
        unsigned short x;                                                                      \
        Half() = default;                                                                      \
        __device__ Half(const Native& value) : x(reinterpret_cast<const unsigned short&>(value)) {} \
        __device__ Half(float value) : Half(narrow(value)) {}                                  \
        __device__ operator Native() const { return reinterpret_cast<const Native&>(x); }      \
        __device__ operator float() const { return widen(reinterpret_cast<const Native&>(x)); } \
    };                                                                                         \
    inline __device__ Half operator-(const Half& a) { return -float(a); }                      \
    KERNELMUT_OPERATOR(Half, +)                                                                \
    KERNELMUT_OPERATOR(Half, -)                                                                \
    KERNELMUT_OPERATOR(Half, *)                                                                \
    KERNELMUT_OPERATOR(Half, /)

namespace c10 {
KERNELMUT_HALF_TYPE(Half, __half, __float2half, __half2float)
KERNELMUT_HALF_TYPE(BFloat16, __nv_bfloat16, __float2bfloat16, __bfloat162float)
}  // namespace c10

namespace at {
using c10::BFloat16, c10::Half;
}
#endif
