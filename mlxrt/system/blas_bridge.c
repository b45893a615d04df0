/* Gives MLX the cblas_sgemm that it calls. Products of a few rows are done here, and the rest by
   scipy-openblas32, which prefixes its symbols.

   sgemm repacks all of B first, which for a few rows costs more than the product. Here B, the
   weights, is read once however many rows there are. It is compiled for the processor at hand. */

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stddef.h>
#include <time.h>

enum { ROW_MAJOR = 101, NO_TRANS = 111 };
enum { FEW_ROWS = 32, MOST_THREADS = 16 };
enum { SHARE = 1 << 16 }; /* values of B that a thread takes at a time */
enum { SPIN_NANOSECONDS = 200000 }; /* the gap between a pass's products; waking takes longer */

#if defined(__AVX512F__)
enum { LANES = 16, ROWS = 4, COLUMNS = 4 }; /* a tile's sums must fit in the registers */
#elif defined(__AVX__)
enum { LANES = 8, ROWS = 4, COLUMNS = 2 };
#else
enum { LANES = 4, ROWS = 4, COLUMNS = 4 };
#endif

typedef float vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef float quad __attribute__((vector_size(16), aligned(4), may_alias));
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

/* Set by blas.py. Linking would put all of OpenBLAS in the global scope, where it would displace
   the copies that NumPy and SciPy bring. */
void (*mlxrt_sgemm)(int, int, int, int, int, int, float, const float *, int, const float *, int,
                    float, float *, int);
int mlxrt_threads = 1;

typedef struct {
  int m, n, k;
  float alpha, beta;
  const float *a, *b;
  float *c;
  size_t lda, ldb, ldc;
} Product;

INLINE void store(const Product *p, int row, int column, float sum) {
  float *c = p->c + row * p->ldc + column;
  *c = p->alpha * sum + (p->beta == 0 ? 0 : p->beta * *c);
}

INLINE float total(vector sums) {
  quad sum = {0};
  UNROLLED for (int i = 0; i < LANES / 4; i++) sum += ((quad *)&sums)[i];
  return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

/* C = A B': each value is a dot product. Its order of sums does not depend on the other rows. */
INLINE void dot_tile(const Product *p, int row, int column, int rows, int columns) {
  const float *a = p->a + row * p->lda, *b = p->b + column * p->ldb;
  vector sums[ROWS][COLUMNS] = {0};
  int at = 0;
  for (; at + LANES <= p->k; at += LANES) {
    UNROLLED for (int j = 0; j < columns; j++) {
      vector weights = *(const vector *)(b + j * p->ldb + at);
      __builtin_prefetch(b + (j + COLUMNS) * p->ldb + at);
      UNROLLED for (int i = 0; i < rows; i++)
        sums[i][j] += *(const vector *)(a + i * p->lda + at) * weights;
    }
  }
  UNROLLED for (int i = 0; i < rows; i++) {
    UNROLLED for (int j = 0; j < columns; j++) {
      float sum = total(sums[i][j]);
      for (int rest = at; rest < p->k; rest++) sum += a[i * p->lda + rest] * b[j * p->ldb + rest];
      store(p, row + i, column + j, sum);
    }
  }
}

/* C = A B: each row of B is added to each row of C. `columns` counts vectors. */
INLINE void sum_tile(const Product *p, int row, int column, int rows, int columns) {
  vector sums[ROWS][COLUMNS] = {0};
  for (int at = 0; at < p->k; at++) {
    UNROLLED for (int j = 0; j < columns; j++) {
      vector values = *(const vector *)(p->b + at * p->ldb + column + j * LANES);
      UNROLLED for (int i = 0; i < rows; i++) sums[i][j] += p->a[(row + i) * p->lda + at] * values;
    }
  }
  UNROLLED for (int i = 0; i < rows; i++) {
    UNROLLED for (int j = 0; j < columns; j++) {
      vector sum = sums[i][j];
      for (int lane = 0; lane < LANES; lane++) store(p, row + i, column + j * LANES + lane, sum[lane]);
    }
  }
}

/* With constant sizes, the compiler keeps a tile's sums in registers. */
#define ALL_ROWS(tile, p, column, columns)                                                         \
  for (int row = 0; row < (p)->m; row += ROWS) {                                                   \
    switch ((p)->m - row) {                                                                        \
    case 1: tile(p, row, column, 1, columns); break;                                               \
    case 2: tile(p, row, column, 2, columns); break;                                               \
    case 3: tile(p, row, column, 3, columns); break;                                               \
    default: tile(p, row, column, ROWS, columns);                                                  \
    }                                                                                              \
  }

static void dot_columns(const Product *p, int column, int end) {
  for (; column + COLUMNS <= end; column += COLUMNS) ALL_ROWS(dot_tile, p, column, COLUMNS)
  for (; column < end; column++) ALL_ROWS(dot_tile, p, column, 1)
}

static void sum_columns(const Product *p) {
  int column = 0;
  for (; column + COLUMNS * LANES <= p->n; column += COLUMNS * LANES)
    ALL_ROWS(sum_tile, p, column, COLUMNS)
  for (; column < p->n; column += LANES) ALL_ROWS(sum_tile, p, column, 1)
}

/* Helpers take shares of one product. One that is late only leaves more to the caller. */
static pthread_mutex_t calling = PTHREAD_MUTEX_INITIALIZER, sleeping = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t has_work = PTHREAD_COND_INITIALIZER;
static Product shared;
static int share_columns, helpers;
static atomic_int untaken, unfinished, sleepers;

static void take_shares(void) {
  int left = untaken;
  while (left > 0) {
    if (!atomic_compare_exchange_weak(&untaken, &left, left - 1)) continue;
    int end = shared.n - (left - 1) * share_columns;
    dot_columns(&shared, end > share_columns ? end - share_columns : 0, end);
    unfinished--;
    left = untaken;
  }
}

static long long nanoseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000000000LL + now.tv_nsec;
}

static void *help(void *unused) {
  for (;;) {
    long long deadline = nanoseconds() + SPIN_NANOSECONDS;
    while (!untaken && nanoseconds() < deadline) {}
    if (!untaken) {
      pthread_mutex_lock(&sleeping);
      sleepers++;
      while (!untaken) pthread_cond_wait(&has_work, &sleeping);
      sleepers--;
      pthread_mutex_unlock(&sleeping);
    }
    take_shares();
  }
  return unused;
}

static void dot_on_threads(const Product *p) {
  for (pthread_t thread; helpers + 1 < mlxrt_threads && helpers + 1 < MOST_THREADS; helpers++)
    pthread_create(&thread, NULL, help, NULL);
  shared = *p;
  share_columns = (SHARE / p->k / COLUMNS + 1) * COLUMNS;
  untaken = unfinished = (p->n + share_columns - 1) / share_columns;
  if (sleepers) {
    pthread_mutex_lock(&sleeping);
    pthread_cond_broadcast(&has_work);
    pthread_mutex_unlock(&sleeping);
  }
  take_shares();
  while (unfinished) sched_yield();
}

void cblas_sgemm(int order, int trans_a, int trans_b, int m, int n, int k, float alpha,
                 const float *a, int lda, const float *b, int ldb, float beta, float *c, int ldc) {
  Product product = {m, n, k, alpha, beta, a, b, c, lda, ldb, ldc};
  int is_few = order == ROW_MAJOR && trans_a == NO_TRANS && m <= FEW_ROWS && k > 0;
  int is_large = (long long)n * k >= 2 * SHARE;
  if (!is_few || (trans_b == NO_TRANS && n % LANES)) {
    mlxrt_sgemm(order, trans_a, trans_b, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc);
  } else if (trans_b == NO_TRANS) {
    sum_columns(&product);
  } else if (is_large && mlxrt_threads > 1 && pthread_mutex_trylock(&calling) == 0) {
    dot_on_threads(&product);
    pthread_mutex_unlock(&calling);
  } else {
    dot_columns(&product, 0, n);
  }
}
