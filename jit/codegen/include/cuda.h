// What only CUDA has, and what it does in hardware.

HY_INLINE int hy_thread() {
    const int thread = threadIdx.x;
#ifdef __CUDACC__
    __builtin_assume(thread >= 0);  // or dividing it by a power of two takes three instructions
#endif
    return thread;
}

HY_INLINE int hy_block() { return blockIdx.x; }

HY_INLINE int hy_block_from_end() { return hy_blocks() - 1 - hy_block(); }

// The next launch may start once every block of this one has said so.
HY_INLINE void hy_start_next() {
#if defined(__CUDACC__) && __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Returns when the launch before has ended, and its writes can be seen.
HY_INLINE void hy_wait_for_earlier() {
#if defined(__CUDACC__) && __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

HY_INLINE int hy_blocks() { return gridDim.x; }

HY_INLINE int hy_popcount(u64 x) { return __popcll(x); }

// An identity that the assembler cannot see through. From sm_90 on, ptxas (12.8 to 13.3 at least) fuses two integer
// min or max instructions into one and drops the negation of an operand. It also lets -int16(-32768) become 32768.
HY_INLINE u32 hy_opaque(u32 x) {
#ifdef __CUDACC__
    asm("prmt.b32 %0, %0, 0, 0x3210;" : "+r"(x));
#endif
    return x;
}

HY_INLINE float hy_from_f16(hy_f16 x) {
    float y;
    asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x.bits));
    return y;
}

HY_INLINE hy_f16 hy_to_f16(float x) {
    hy_f16 y;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y.bits) : "f"(x));
    return y;
}

HY_INLINE hy_bf16 hy_to_bf16(float x) {
#if __CUDA_ARCH__ >= 800
    hy_bf16 y;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(y.bits) : "f"(x));
    return y;
#else
    return hy_soft_bf16(x);
#endif
}

template <int Bytes> struct hy_word { typedef uint4 type; };
template <> struct hy_word<8> { typedef u64 type; };
template <> struct hy_word<4> { typedef u32 type; };
template <> struct hy_word<2> { typedef u16 type; };
template <> struct hy_word<1> { typedef u8 type; };

template <class T, int N> struct hy_pack { T at[N]; };

template <int N, class T> HY_INLINE hy_pack<T, N> hy_load(const T* address) {
    typedef typename hy_word<N * sizeof(T)>::type Word;
    const Word word = *reinterpret_cast<const Word*>(address);
    return hy_bits<hy_pack<T, N>>(word);
}

// It takes no room in the L1 cache, and is the first to leave the L2.
template <class T> HY_INLINE hy_pack<T, 16 / sizeof(T)> hy_load_cold(const T* address) {
#if defined(__CUDACC__) && __CUDA_ARCH__ >= 800
    u64 policy;
    uint4 word;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    asm volatile("ld.global.L1::no_allocate.L2::cache_hint.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
                 : "=r"(word.x), "=r"(word.y), "=r"(word.z), "=r"(word.w) : "l"(address), "l"(policy));
    return hy_bits<hy_pack<T, 16 / sizeof(T)>>(word);
#else
    return hy_load<16 / sizeof(T)>(address);
#endif
}

template <int K, class T, int N> HY_INLINE u32 hy_word_with(hy_pack<T, N> pack) {
    return hy_bits<hy_pack<u32, N * sizeof(T) / 4>>(pack).at[K * sizeof(T) / 4];
}

// One instruction. Given the element alone, the compiler moves an upper half down and then up again.
template <int K, int N> HY_INLINE float hy_half_to_float(hy_pack<hy_bf16, N> pack) {
    const u32 word = hy_word_with<K>(pack);
    return hy_bits<float>(K % 2 ? word & 0xffff0000u : word << 16);
}

// The instruction that converts a byte runs at an eighth of the full rate, so only one byte in four takes it. The
// others are added to the bits of 1.5 * 2^23, where a float counts in ones.
template <int K, class T, int N> HY_INLINE float hy_byte_to_float(hy_pack<T, N> pack) {
    const u32 word = hy_word_with<K>(pack);
#ifdef __CUDACC__
    if constexpr (K % 4 != 0) {
        u32 sum = 0x4b400000;
        if constexpr (T(-1) < T(0)) asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(word), "r"(1 << K % 4 * 8));
        else asm("dp4a.u32.u32 %0, %1, %2, %0;" : "+r"(sum) : "r"(word), "r"(1 << K % 4 * 8));
        return __uint_as_float(sum) - 12582912.0f;
    }
#endif
    return T(word >> K % 4 * 8);
}

template <class T, class... V> HY_INLINE void hy_store(T* address, V... values) {
    typedef typename hy_word<sizeof...(V) * sizeof(T)>::type Word;
    *reinterpret_cast<Word*>(address) = hy_bits<Word>(hy_pack<T, sizeof...(V)>{{T(values)...}});
}

template <class T, class F> HY_INLINE T hy_by_words(T value, F exchange) {
    u32 words[(sizeof(T) + 3) / 4] = {};
    HY_COPY(words, &value, sizeof(T));
#pragma unroll
    for (int k = 0; k < int(sizeof(words) / 4); ++k) words[k] = exchange(words[k]);
    HY_COPY(&value, words, sizeof(T));
    return value;
}

// The assembler fuses a product with a sum wherever it sees both.
template <class T> HY_INLINE T hy_stored(T value) {
    return hy_by_words(value, [](u32 word) { return hy_opaque(word); });
}

template <class T> HY_INLINE T hy_shuffle_xor(u32 mask, T value, int distance) {
    return hy_by_words(value, [=](u32 word) { return __shfl_xor_sync(mask, word, distance); });
}

// A plain sum could fuse with a product before it, and then the two lanes would disagree in the last bit.
template <class T> HY_INLINE T hy_shuffle_add(u32 mask, T value, int distance) {
    const T other = hy_shuffle_xor(mask, value, distance);
    if constexpr (sizeof(T) == 4) return __fadd_rn(value, other);
    else return __dadd_rn(value, other);
}

template <class T> HY_INLINE T hy_shuffle_first(u32 mask, T value, int lanes) {
    return hy_by_words(value, [=](u32 word) { return __shfl_sync(mask, word, 0, lanes); });
}

HY_INLINE void hy_sync_warp(u32 mask) { __syncwarp(mask); }

HY_INLINE void hy_sync_block() { __syncthreads(); }

// True in the block that arrives last, which then sees what the others wrote. The ticket ends at zero again.
HY_INLINE bool hy_last_block(u32* ticket) {
    bool last = false;
    __syncthreads();
    if (threadIdx.x == 0) {
#ifdef __CUDACC__
        u32 before;  // __threadfence() is sequentially consistent, which takes longer
        asm volatile("atom.acq_rel.gpu.inc.u32 %0, [%1], %2;" : "=r"(before) : "l"(ticket), "r"(gridDim.x - 1) : "memory");
        last = before == gridDim.x - 1;
#else
        __threadfence();
        last = atomicInc(ticket, gridDim.x - 1) == gridDim.x - 1;
        if (last) __threadfence();
#endif
    }
    return __syncthreads_or(last);
}

// gate[0] counts arrivals and gate[1] counts openings. Gives the openings before this arrival.
HY_INLINE u32 hy_arrive(u32* gate) {
    const u32 before = *static_cast<const volatile u32*>(gate + 1);
    __threadfence();
    if (atomicInc(gate, gridDim.x - 1) == gridDim.x - 1) {
        __threadfence();
        atomicAdd(gate + 1, 1u);
    }
    return before;
}

// Only for a cooperative launch.
HY_INLINE void hy_sync_grid(u32* gate) {
    __syncthreads();
    if (threadIdx.x == 0) {
        const u32 before = hy_arrive(gate);
        while (*static_cast<const volatile u32*>(gate + 1) == before) {}
        __threadfence();
    }
    __syncthreads();
}

// Compare-and-swap on the aligned word that holds the element.
template <class T, class V, class F> HY_INLINE void hy_atomic(T* address, V operand, F change) {
    typedef hy_unsigned<T> Word;
    typedef typename hy_word<sizeof(T)>::type Bits;
    const u32 offset = u32(reinterpret_cast<u64>(address) % sizeof(Word)), shift = 8 * offset;
    Word* const word = reinterpret_cast<Word*>(reinterpret_cast<char*>(address) - offset);
    for (Word seen = *reinterpret_cast<volatile Word*>(word);;) {
        const Bits old = Bits(seen >> shift), flips = old ^ hy_bits<Bits>(T(change(hy_bits<T>(old), operand)));
        if (flips == 0) return;
        const Word found = atomicCAS(word, seen, seen ^ Word(flips) << shift);
        if (found == seen) return;
        seen = found;
    }
}

template <class T> HY_INLINE void hy_atomic_add(T* address, T value) { atomicAdd(address, value); }

// For elements too wide to swap. Independent thread scheduling lets a warp's lanes take turns.
template <class T, class V, class F> HY_INLINE void hy_locked(T* address, V operand, F change) {
    for (bool done = false; !done;) {
        if (atomicCAS(hy_lock(), 0, 1) == 0) {
            __threadfence();
            *address = change(*address, operand);
            __threadfence();
            atomicExch(hy_lock(), 0);
            done = true;
        }
    }
}

HY_INLINE int* hy_lock() {
    static __device__ int lock;
    return &lock;
}

HY_INLINE u64 hy_reserve(u64* count, u64 size) { return atomicAdd(count, size); }

HY_INLINE bool hy_failed(const volatile i64* fault) { return *fault != 0; }

HY_INLINE bool hy_claim(i64* fault, i64 site) { return atomicCAS(reinterpret_cast<u64*>(fault), 0ull, u64(site)) == 0; }

// Both wait for the threads that have not returned, and count only those.
HY_INLINE bool hy_whole_block(int threads) { return __syncthreads_count(1) == threads; }

HY_INLINE bool hy_whole_warp(u32 mask) { return (__ballot_sync(mask, 1) & mask) == mask; }

// A barrier across the grid, for a block that has just met. False if some block has failed, and so will not come.
HY_INLINE bool hy_sync_grid_unless(u32* gate, i64* fault) {
    bool failed = false;
    if (threadIdx.x == 0) {
        const u32 before = hy_arrive(gate);
        while (*static_cast<const volatile u32*>(gate + 1) == before && !(failed = hy_failed(fault))) {}
        __threadfence();
    }
    return !__syncthreads_or(failed);
}
