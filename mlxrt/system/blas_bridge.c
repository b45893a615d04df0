/* Gives MLX the cblas_sgemm that it calls, from scipy-openblas32, which prefixes its symbols. */

enum { ROW_MAJOR = 101, NO_TRANS = 111, TRANS = 112 };

/* Set by blas.py. Linking would put all of OpenBLAS in the global scope, where it would displace
   the copies that NumPy and SciPy bring. */
void (*mlxrt_sgemm)(int, int, int, int, int, int, float, const float *, int, const float *, int,
                    float, float *, int);
void (*mlxrt_sgemv)(int, int, int, int, float, const float *, int, const float *, int, float,
                    float *, int);

void cblas_sgemm(int order, int trans_a, int trans_b, int m, int n, int k, float alpha,
                 const float *a, int lda, const float *b, int ldb, float beta, float *c, int ldc) {
  if (order != ROW_MAJOR || m != 1 || k == 0) {
    mlxrt_sgemm(order, trans_a, trans_b, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc);
    return;
  }
  /* sgemm repacks all of B first, which costs more than one row's product. */
  int step = trans_a == NO_TRANS ? 1 : lda;
  if (trans_b == NO_TRANS)
    mlxrt_sgemv(ROW_MAJOR, TRANS, k, n, alpha, b, ldb, a, step, beta, c, 1);
  else
    mlxrt_sgemv(ROW_MAJOR, NO_TRANS, n, k, alpha, b, ldb, a, step, beta, c, 1);
}
