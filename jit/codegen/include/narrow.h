// Floats of fewer than 32 bits, as bit patterns. All rounding is to nearest, ties to even.

struct hy_f16 { u16 bits; };

struct hy_bf16 { u16 bits; };

struct hy_e4m3 { u8 bits; };

struct hy_e5m2 { u8 bits; };

// Truncates, and sets the last bit if anything was lost, so that a second rounding is still correct.
HY_INLINE float hy_round_to_odd(double x) {
    const float near = float(x);
    if (double(near) == x || x != x) return near;
    return hy_bits<float>((hy_bits<u32>(near) - (fabs(double(near)) > fabs(x))) | 1u);
}

// E exponent bits and M fraction bits. Overflow is the pattern past the largest number.
template <int E, int M, u32 Overflow> HY_INLINE u32 hy_pack_float(float x) {
    const u32 bias = (1u << (E - 1)) - 1, drop = 23 - M;
    const u32 size = hy_bits<u32>(x) & 0x7fffffffu, sign = hy_bits<u32>(x) >> 31 << (E + M);
    if (size > 0x7f800000u) return sign | Overflow | 1u << (M - 1);
    if (size < (128 - bias) << 23) {
        const u32 unit = (128 - bias + drop) << 23;  // adding this rounds to a subnormal's precision
        return sign | (hy_bits<u32>(hy_bits<float>(size) + hy_bits<float>(unit)) - unit);
    }
    const u32 bits = (size - ((127 - bias) << 23) + (1u << (drop - 1)) - 1 + (size >> drop & 1)) >> drop;
    return sign | (bits < Overflow ? bits : Overflow);
}

HY_INLINE float hy_from_bf16(hy_bf16 x) { return hy_bits<float>(u32(x.bits) << 16); }

HY_INLINE hy_bf16 hy_soft_bf16(float x) {
    const u32 bits = hy_bits<u32>(x);
    return {u16(x != x ? bits >> 16 | 0x40 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
}

HY_INLINE float hy_from_e5m2(hy_e5m2 x) { return hy_from_f16({u16(x.bits << 8)}); }

HY_INLINE hy_e5m2 hy_to_e5m2(float x) { return {u8(hy_pack_float<5, 2, 0x7c>(x))}; }

HY_INLINE float hy_from_e4m3(hy_e4m3 x) {
    const u32 size = x.bits & 0x7fu;
    return hy_from_f16({u16((x.bits & 0x80u) << 8 | (size == 0x7f ? 0x7e00 : size << 7))}) * 256.0f;
}

// This format has no infinity: overflow is NaN, as in ml_dtypes. The hardware's conversion would saturate.
HY_INLINE hy_e4m3 hy_to_e4m3(float x) { return {u8(hy_pack_float<4, 3, 0x7f>(x))}; }

// x and y are the values of a and b.
template <class T> HY_INLINE T hy_next_narrow(T a, T b, float x, float y) {
    if (x != x || y != y || x == y) return y != y ? b : a;
    if (x == 0) a.bits = (y < 0) << (8 * sizeof(T) - 1) | 1;
    else a.bits += (x < y) == (x > 0) ? 1 : -1;
    return a;
}
