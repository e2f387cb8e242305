"""Holds the online softmax of the Gluon attention kernels, for one warpgroup's queries."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

ROWS = gl.constexpr(64)  # queries per warpgroup


@gluon.constexpr_function
def mma_layout(columns):
    """Returns the register layout of a warpgroup matmul's result, [ROWS, columns]."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.jit
def softmax_step(scores, m_i, l_i, qk_scale, tile_start, last_seen, MASKED: gl.constexpr):
    """Takes one step of the online softmax. Returns `p`, `m_i`, `l_i` and the factor for `acc`.

    If MASKED, each query sees only the positions up to its `last_seen`.
    """
    if MASKED:
        position = tile_start + gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))
        scores = gl.where(position[None, :] <= last_seen[:, None], scores, float("-inf"))
    m_new = gl.maximum(m_i, gl.max(scores, 1) * qk_scale)
    p = gl.exp2(scores * qk_scale - m_new[:, None])
    alpha = gl.exp2(m_i - m_new)
    return p, m_new, l_i * alpha + gl.sum(p, 1), alpha


@gluon.jit
def scale_rows(acc, factors):
    return acc * gl.convert_layout(factors, gl.SliceLayout(1, acc.type.layout))[:, None]


@gluon.constexpr_function
def _rescale_assembly(count):
    """Returns PTX that multiplies a thread's `count` sums by their factors, and its constraints.

    The sums alternate in pairs between two rows, so factors 0 and 2 stand for all.
    """
    factor = [f"${2 * count + i}" for i in range(count)]
    products = " ".join(f"mul.f32 ${i}, ${i}, {factor[i]};" for i in range(count))
    changed = f"setp.neu.f32 p, {factor[0]}, 1.0; setp.neu.or.f32 p, {factor[2]}, 1.0, p;"
    skip = "vote.sync.any.pred p, p, -1; @!p bra.uni DONE;"
    constraints = ["=f"] * count + [str(i) for i in range(count)] + ["f"] * count
    return f"{{ .reg .pred p; {changed} {skip} {products} DONE: }}", ",".join(constraints)


@gluon.jit
def rescale(acc, alpha):
    """Runs `scale_rows`, unless all of a warp's factors are 1.

    In a long context they nearly always are. Gluon cannot branch for one warp, so this is assembly.
    """
    COUNT: gl.constexpr = acc.shape[1] // 2
    ASSEMBLY: gl.constexpr = _rescale_assembly(COUNT)
    factors = gl.convert_layout(alpha, gl.SliceLayout(1, acc.type.layout))[:, None]
    return gl.inline_asm_elementwise(
        ASSEMBLY[0], ASSEMBLY[1], [acc, factors], gl.float32, is_pure=False, pack=COUNT
    )


@gluon.jit
def as_left_operand(p, acc, dtype: gl.constexpr):
    """Rounds `p` to `dtype`, ready to be multiplied into `acc`. No data moves.

    The compiler would put off a plain conversion until the next scores need `p`'s registers too.
    """
    TYPE: gl.constexpr = "bf16x2" if dtype == gl.bfloat16 else "f16x2"
    p = gl.inline_asm_elementwise(
        "cvt.rn." + TYPE + ".f32 $0, $2, $1;", "=r,r,r", [p], dtype.value, is_pure=False, pack=2
    )
    return gl.convert_layout(p, gl.DotOperandLayout(0, acc.type.layout, 2))
