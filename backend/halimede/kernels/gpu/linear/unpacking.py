"""Turns a plane of packed codes into weights: anywhere through float32, and on NVIDIA's cards two at a time.

A register holds two words. Setting the bits of 128 (bfloat16) or 1024 (float16) above a code makes that number plus the
code, with no conversion. An E2M1 code's bits, put at the end of the exponent, are its value times a power of two.
"""

# mypy: allow-untyped-defs
import triton
import triton.language as tl

SPAN = tl.constexpr(64)
# For each plane of E2M1 codes, where a word has their four bits, from the highest. Three of the planes are then one
# shift away from where a bfloat16 has its sign, the end of its exponent and the start of its fraction.
FP4_PLACES = (15, 8, 7, 6), (12, 5, 4, 3), (9, 2, 1, 0), (14, 11, 10, 13)


@triton.constexpr_function
def fp4_moves(plane, half):
    """The (shift to the left, mask) pairs that together put a plane's bits into a 16-bit float."""
    masks = {}
    for source, target in zip(FP4_PLACES[plane], (15, 11, 10, 9) if half else (15, 8, 7, 6), strict=True):
        masks[target - source] = masks.get(target - source, 0) | 1 << target
    return tuple(masks.items())


@triton.constexpr_function
def fp4_place(plane, bit):
    return FP4_PLACES[plane][bit]


@triton.constexpr_function
def paired_assembly(plane, bits, kind, half):
    """Gives $0 from two words in $1, their high bits in $2, and a pair of `scales` for each in $3 and $4."""
    fma = "fma.rn.f16x2" if half else "fma.rn.bf16x2"
    one, magic, unit = (0x3C00, 0x6400, 0x7400) if half else (0x3F80, 0x4300, 0x7E80)
    lines = [
        ".reg .b32 v, t, s, o, one, zero, c",
        f"mov.b32 one, {one * 0x10001}",
        "mov.b32 zero, 0x80008000",
        "prmt.b32 s, $3, $4, 0x5410",
    ]
    if kind == "floats":
        lines.append("mov.b32 v, 0")
        for shift, mask in fp4_moves(plane, half):
            lines.append(f"shl.b32 t, $1, {shift}" if shift >= 0 else f"shr.u32 t, $1, {-shift}")
            lines.append(f"lop3.b32 v, t, {mask * 0x10001}, v, 0xea")
        lines += [f"mov.b32 c, {unit * 0x10001}", f"{fma} v, v, c, zero", f"{fma} $0, v, s, zero"]
    else:
        lines += [f"shr.u32 v, $1, {4 * plane}", f"lop3.b32 v, v, 0x000f000f, {magic * 0x10001}, 0xea"]
        if bits > 4:
            lines.append(f"shl.b32 t, $2, {4 - 2 * plane}" if plane < 3 else "shr.u32 t, $2, 2")
            lines.append("lop3.b32 v, t, 0x00300030, v, 0xea")
        middle = 1 << (bits - 1) if kind == "mins" else 0
        lines += ["prmt.b32 o, $3, $4, 0x7632", f"mov.b32 c, {(magic + middle | 0x8000) * 0x10001}"]
        if kind == "zeros":
            lines += [f"{fma} o, o, one, c", f"{fma} v, v, one, o", f"{fma} $0, v, s, zero"]
        else:
            lines += [f"{fma} v, v, one, c", f"{fma} $0, v, s, o"]
    return "{ " + "; ".join(lines) + "; }"


@triton.jit
def _half_of(pairs, WHICH: tl.constexpr):
    """The first or the second half of the columns. A single column is both."""
    if pairs.shape[1] == 1:
        return pairs
    else:
        halves = tl.split(tl.permute(tl.reshape(pairs, [pairs.shape[0], 2, pairs.shape[1] // 2]), [0, 2, 1]))
        return halves[WHICH]


@triton.jit
def widen_plane(
    words, tops, step_scales, PLANE: tl.constexpr, BITS: tl.constexpr, KIND: tl.constexpr, PAIRED: tl.constexpr,
    dtype: tl.constexpr,
):  # fmt: skip
    """[lines, SPAN]. `step_scales` is [lines, groups]."""
    own = _half_of(_half_of(step_scales, PLANE // 2), PLANE % 2)
    spread = tl.broadcast_to(own[:, :, None], [own.shape[0], own.shape[1], SPAN // own.shape[1]])
    pairs = tl.reshape(spread, words.shape)
    if PAIRED:
        ASSEMBLY: tl.constexpr = paired_assembly(PLANE, BITS, KIND, dtype == tl.float16)
        halves = tl.inline_asm_elementwise(ASSEMBLY, "=r,r,r,r,r", [words, tops.to(tl.int16), pairs], tl.int16, True, 2)
        return halves.to(dtype, bitcast=True)
    else:
        HALF: tl.constexpr = tl.int32 if dtype == tl.float32 else tl.int16
        scale = pairs.to(HALF).to(dtype, bitcast=True).to(tl.float32)
        offset = (pairs >> dtype.primitive_bitwidth).to(HALF).to(dtype, bitcast=True).to(tl.float32)
        FIELD: tl.constexpr = 8 if BITS == 8 else 4
        codes = words.to(tl.int32) >> FIELD * PLANE & (1 << FIELD) - 1
        if BITS == 5 or BITS == 6:
            codes |= (tops.to(tl.int32) >> 2 * PLANE & 3) << 4
        if KIND == "floats":
            bits = tl.zeros_like(codes)
            for bit in tl.static_range(4):
                bits |= (words.to(tl.int32) >> fp4_place(PLANE, bit) & 1) << (12 - bit if bit else 15)
            bits = bits.to(tl.uint16)
            values = bits.to(tl.float16, bitcast=True).to(tl.float32) * 16384.0 * scale
        else:
            values = (codes | 0x4B000000).to(tl.float32, bitcast=True)  # 2^23 more, without a slow conversion
            if KIND == "zeros":
                values = (values + (offset - 8388608.0)) * scale
            else:
                values = (values - (8388608.0 + (1 << BITS - 1))) * scale + offset
        return values.to(dtype)
