// What NVRTC declares by itself, so that clang-tidy can parse the kernels with no CUDA toolkit.
#pragma once
#pragma clang system_header

#define __CUDACC__ 1
#define __host__ __attribute__((host))
#define __device__ __attribute__((device))
#define __global__ __attribute__((global))
#define __shared__ __attribute__((shared))
#define __grid_constant__ __attribute__((grid_constant))
#define __forceinline__ inline __attribute__((always_inline))
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __launch_bounds__(...) __attribute__((launch_bounds(__VA_ARGS__)))

template <class T>
struct Vector2 {
  T x, y;
};
template <class T>
struct Vector3 {
  T x, y, z;
};
template <class T>
struct Vector4 {
  T x, y, z, w;
};
using int2 = Vector2<int>;
using uint2 = Vector2<unsigned>;
using float2 = Vector2<float>;
using int3 = Vector3<int>;
using uint3 = Vector3<unsigned>;
using int4 = Vector4<int>;
using uint4 = Vector4<unsigned>;
using float4 = Vector4<float>;

extern const __device__ uint3 threadIdx, blockIdx, blockDim, gridDim;

__device__ int2 make_int2(int, int);
__device__ int4 make_int4(int, int, int, int);
__device__ uint4 make_uint4(unsigned, unsigned, unsigned, unsigned);

__device__ void __syncwarp(unsigned lanes = ~0U);
__device__ void __threadfence();
__device__ int __any_sync(unsigned lanes, int predicate);
__device__ unsigned __ballot_sync(unsigned lanes, int predicate);
__device__ unsigned __match_any_sync(unsigned lanes, int value);
template <class T>
__device__ T __shfl_sync(unsigned lanes, T value, int lane, int width = 32);
template <class T>
__device__ T __shfl_up_sync(unsigned lanes, T value, unsigned distance);
template <class T>
__device__ T __shfl_down_sync(unsigned lanes, T value, unsigned distance);
template <class T>
__device__ T __shfl_xor_sync(unsigned lanes, T value, int mask);
__device__ unsigned __reduce_max_sync(unsigned lanes, unsigned value);
__device__ unsigned __reduce_min_sync(unsigned lanes, unsigned value);

__device__ int atomicAdd(int*, int);
__device__ unsigned atomicAdd(unsigned*, unsigned);
__device__ unsigned atomicInc(unsigned*, unsigned);
__device__ unsigned atomicOr(unsigned*, unsigned);
__device__ unsigned atomicMax(unsigned*, unsigned);
__device__ unsigned long long atomicMax(unsigned long long*, unsigned long long);
template <class T>
__device__ T __ldcs(const T*);
template <class T>
__device__ void __stcs(T*, T);
__device__ bool __isGlobal(const void*);
template <class T>
__device__ T __ldca(const T*);
__device__ unsigned long __cvta_generic_to_shared(const void*);

__device__ void* memcpy(void*, const void*, unsigned long);
__device__ long long llabs(long long);
__device__ unsigned __byte_perm(unsigned, unsigned, unsigned);
__device__ unsigned __vmaxu2(unsigned, unsigned);
__device__ int __clz(int);
__device__ int __ffs(int);
__device__ int __popc(unsigned);
__device__ unsigned __float_as_uint(float);
__device__ float __uint_as_float(unsigned);
__device__ float __fadd_rn(float, float);
__device__ float __fmul_rn(float, float);
__device__ float __fmaf_rn(float, float, float);
__device__ float erfcf(float);
__device__ float expf(float);
__device__ float fabsf(float);
__device__ float fmaxf(float, float);
__device__ float log1pf(float);
__device__ float sqrtf(float);
__device__ float tanhf(float);
