/* 16-bit floats in plain C. */

static inline float from_bits(uint32_t bits) { float f; memcpy(&f, &bits, 4); return f; }
static inline uint32_t to_bits(float f) { uint32_t bits; memcpy(&bits, &f, 4); return bits; }
static inline uint32_t half_at(const void *p, int i) {
    uint16_t bits;
    memcpy(&bits, (const char *)p + 2 * i, 2);
    return bits;
}

static inline float from_half(uint32_t h) {
    /* Moved into place, the exponent is 112 too small; subnormals come out right too. */
    uint32_t magnitude = to_bits(from_bits((h & 0x7fff) << 13) * 0x1p112f);
    uint32_t not_finite = (h & 0x7c00) == 0x7c00 ? 0x7f800000 : 0;
    return from_bits(magnitude | not_finite | (h & 0x8000) << 16);
}

static inline uint16_t to_half_bits(float f) {
    uint32_t sign = to_bits(f) >> 16 & 0x8000, bits = to_bits(f) & 0x7fffffff;
    if (bits > 0x7f800000) return (uint16_t)(sign | 0x7e00);
    if (fabsf(f) >= 65520.0f) return (uint16_t)(sign | 0x7c00);
    if (fabsf(f) < 0x1p-14f) return (uint16_t)(sign | (uint32_t)lrintf(fabsf(f) * 0x1p24f));
    return (uint16_t)(sign | (bits - (112u << 23) + 0xfff + (bits >> 13 & 1)) >> 13);
}
