/* Uses cuBLAS, nvrtc and the driver. The prototypes are written out so that no headers are needed. */
#include <stddef.h>
int cudaMalloc(void *, size_t);
int cublasCreate_v2(void **), cublasSdot_v2(void *, int, const float *, int, const float *, int, float *);
int nvrtcCreateProgram(void **, const char *, const char *, int, void *, void *);
int nvrtcCompileProgram(void *, int, const char **), nvrtcGetCUBIN(void *, char *);
int cuModuleLoadData(void **, const void *), cuModuleGetFunction(void **, void *, const char *);
int cuLaunchKernel(void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void *, void **, void **);

/* Fills a vector with 0..9 by a kernel compiled now, and returns its dot product with itself, or -1. */
int sum_of_squares(void) {
    static char cubin[1 << 20];
    const char *source = "extern \"C\" __global__ void fill(float *x) { x[threadIdx.x] = threadIdx.x; }";
    const char *options[] = {"-arch=sm_90"};
    void *program, *module, *kernel, *blas;
    float *x, sum;
    void *arguments[] = {&x};
    int failed = cudaMalloc(&x, 10 * sizeof *x) || nvrtcCreateProgram(&program, source, "fill.cu", 0, 0, 0) ||
                 nvrtcCompileProgram(program, 1, options) || nvrtcGetCUBIN(program, cubin) ||
                 cuModuleLoadData(&module, cubin) || cuModuleGetFunction(&kernel, module, "fill") ||
                 cuLaunchKernel(kernel, 1, 1, 1, 10, 1, 1, 0, 0, arguments, 0) || cublasCreate_v2(&blas) ||
                 cublasSdot_v2(blas, 10, x, 1, x, 1, &sum);
    return failed ? -1 : (int)sum;
}
