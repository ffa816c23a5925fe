"""Turns a plane of packed codes into weights: anywhere through float32, and on NVIDIA's cards two at a time.

A register holds two words. Setting the bits of 128 (bfloat16) or 1024 (float16) above a code makes that number plus the
code, with no conversion. An E2M1 code's bits, put at the end of the exponent, are its value times a power of two.
"""

# mypy: allow-untyped-defs
import triton
import triton.language as tl

SPAN = tl.constexpr(64)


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
        lines += [f"shl.b32 t, $1, {12 - 4 * plane}", f"shr.u32 v, t, {3 if half else 6}", "and.b32 t, t, 0x80008000"]
        lines += [f"lop3.b32 v, v, {0x0E000E00 if half else 0x01C001C0}, t, 0xea", f"mov.b32 c, {unit * 0x10001}"]
        lines += [f"{fma} v, v, c, zero", f"{fma} $0, v, s, zero"]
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
def widen_plane(
    words, tops, scales, lines, all_lines, step, PLANE: tl.constexpr, BITS: tl.constexpr, KIND: tl.constexpr,
    GROUP: tl.constexpr, PAIRED: tl.constexpr, dtype: tl.constexpr,
):  # fmt: skip
    """[lines, SPAN]"""
    own = scales + (step * (4 * SPAN // GROUP) + PLANE * SPAN // GROUP).to(tl.int64) * all_lines
    pairs = tl.load(own + lines)
    for group in tl.static_range(1, SPAN // GROUP):
        pairs = tl.where(tl.arange(0, SPAN)[None, :] // GROUP == group, tl.load(own + group * all_lines + lines), pairs)
    if PAIRED:
        ASSEMBLY: tl.constexpr = paired_assembly(PLANE, BITS, KIND, dtype == tl.float16)
        return tl.inline_asm_elementwise(ASSEMBLY, "=r,r,r,r,r", [words, tops.to(tl.int16), pairs], dtype, True, 2)
    else:
        HALF: tl.constexpr = tl.int32 if dtype == tl.float32 else tl.int16
        scale = pairs.to(HALF).to(dtype, bitcast=True).to(tl.float32)
        offset = (pairs >> dtype.primitive_bitwidth).to(HALF).to(dtype, bitcast=True).to(tl.float32)
        FIELD: tl.constexpr = 8 if BITS == 8 else 4
        codes = words.to(tl.int32) >> FIELD * PLANE & (1 << FIELD) - 1
        if BITS == 5 or BITS == 6:
            codes |= (tops.to(tl.int32) >> 2 * PLANE & 3) << 4
        if KIND == "floats":
            bits = ((codes & 8) << 12 | (codes & 7) << 9).to(tl.uint16)
            values = bits.to(tl.float16, bitcast=True).to(tl.float32) * 16384.0 * scale
        else:
            values = (codes | 0x4B000000).to(tl.float32, bitcast=True)  # 2^23 more, without a slow conversion
            if KIND == "zeros":
                values = (values + (offset - 8388608.0)) * scale
            else:
                values = (values - (8388608.0 + (1 << BITS - 1))) * scale + offset
        return values.to(dtype)
