// Gives host code under g++ the names that it has in a .cu file under nvcc.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <math.h>
#include <stdlib.h>

#include <type_traits>

#include "launches.h"

#define __launch_bounds__(...)

#define KERNELMUT_ORDER(Result, First, Second)                                   \
    inline Result min(First a, Second b) { return (Result)b < (Result)a ? b : a; } \
    inline Result max(First a, Second b) { return (Result)a < (Result)b ? b : a; }
#define KERNELMUT_ORDER_INTEGERS(Integer)                                  \
    KERNELMUT_ORDER(Integer, Integer, Integer)                             \
    KERNELMUT_ORDER(unsigned Integer, unsigned Integer, unsigned Integer)  \
    KERNELMUT_ORDER(unsigned Integer, Integer, unsigned Integer)           \
    KERNELMUT_ORDER(unsigned Integer, unsigned Integer, Integer)
KERNELMUT_ORDER_INTEGERS(int)
KERNELMUT_ORDER_INTEGERS(long)
KERNELMUT_ORDER_INTEGERS(long long)

inline float min(float a, float b) { return fminf(a, b); }
inline float max(float a, float b) { return fmaxf(a, b); }
inline double min(double a, double b) { return fmin(a, b); }
inline double max(double a, double b) { return fmax(a, b); }
inline double min(float a, double b) { return fmin(a, b); }
inline double max(float a, double b) { return fmax(a, b); }
inline double min(double a, float b) { return fmin(a, b); }
inline double max(double a, float b) { return fmax(a, b); }
