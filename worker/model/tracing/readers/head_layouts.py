"""This module lists the ways in which heads, gates and norms may lie in the QKV projections."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from worker.model.spec import Attention, Heads, Norm, OutputGate, Projection

# These are the norms of the queries, the keys and the values.
_NormRoles = tuple[Norm | None, Norm | None, Norm | None]


def layout_candidates(
    num_heads: int, projections: list[Projection], norms: list[Norm], out: Projection
) -> Iterator[Attention]:
    """Yield each way to assign the projections' outputs and the norms to q, k, v and a gate.

    These candidates have no position encoding yet, and a scale of 1.
    """
    if num_heads == 0 or out.in_features % num_heads != 0:
        return
    head_dim = out.in_features // num_heads
    for qkv in itertools.permutations(projections):
        sizes = [projection.out_features for projection in qkv]
        layouts: list[tuple[Heads, OutputGate | None]] = []
        layouts += [(heads, None) for heads in _plain_layouts(num_heads, head_dim, sizes)]
        layouts += _gated_layouts(num_heads, head_dim, sizes)
        for (heads, gate), roles in itertools.product(layouts, _norm_roles(norms)):
            if _norms_fit(roles, heads):
                q_norm, k_norm, v_norm = roles
                yield Attention(qkv, out, heads, 1.0, q_norm, k_norm, v_norm=v_norm, gate=gate)


def _plain_layouts(num_heads: int, head_dim: int, sizes: list[int]) -> list[Heads]:
    q_size = num_heads * head_dim
    kv_size = sum(sizes) - q_size
    layouts = []
    contiguous = _contiguous(num_heads, head_dim, kv_size)
    if contiguous is not None:
        layouts.append(contiguous)
    if contiguous is not None and len(sizes) <= 2:
        # In this layout, all queries come first, and then a key and a value for each KV head.
        layouts.append(replace(contiguous, v_offset=q_size + head_dim, kv_stride=2 * head_dim))
    if contiguous is not None and len(sizes) == 1:
        # In this layout, each KV head has its queries, its key and its value together.
        group_q_size = contiguous.q_stride
        stride = group_q_size + 2 * head_dim
        by_kv_head = replace(
            contiguous,
            q_stride=stride,
            k_offset=group_q_size,
            v_offset=group_q_size + head_dim,
            kv_stride=stride,
        )
        layouts.append(by_kv_head)
    if sizes == [q_size, kv_size] and (doubled := _contiguous(num_heads, head_dim, 2 * kv_size)):
        # In this layout, the second projection gives both the keys and the values.
        layouts.append(replace(doubled, v_offset=doubled.k_offset))
    return layouts


def _gated_layouts(
    num_heads: int, head_dim: int, sizes: list[int]
) -> Iterator[tuple[Heads, OutputGate]]:
    """Yield the layouts in which a gate follows each query, or has a projection of its own."""
    if len(sizes) < 3:
        return
    q_size = num_heads * head_dim
    heads = _contiguous(num_heads, head_dim, kv_size=sizes[1] + sizes[2])
    if heads is None:
        return
    if len(sizes) == 3 and sizes[0] == 2 * q_size:
        heads = replace(
            heads,
            q_stride=2 * heads.q_stride,
            k_offset=heads.k_offset + q_size,
            v_offset=heads.v_offset + q_size,
            q_gap=head_dim,
        )
        gate = OutputGate(offset=head_dim, stride=2 * head_dim, size=head_dim)
    elif len(sizes) == 4 and sizes[0] == q_size and sizes[3] in (num_heads, q_size):
        size = sizes[3] // num_heads
        gate = OutputGate(offset=sum(sizes[:3]), stride=size, size=size)
    else:
        return
    yield heads, gate
    yield heads, replace(gate, softplus=True)


def _contiguous(num_heads: int, head_dim: int, kv_size: int) -> Heads | None:
    """Return the layout with all queries first, then all keys, and then all values, if it fits."""
    num_kv_heads, remainder = divmod(kv_size, 2 * head_dim)
    if remainder != 0 or num_kv_heads < 1 or num_heads % num_kv_heads != 0:
        return None
    q_size = num_heads * head_dim
    return Heads(
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        head_dim=head_dim,
        q_stride=q_size // num_kv_heads,
        k_offset=q_size,
        v_offset=q_size + num_kv_heads * head_dim,
        kv_stride=head_dim,
    )


def _norm_roles(norms: list[Norm]) -> list[_NormRoles]:
    """Return the ways to assign the norms. The keys have one only if the queries do."""
    if not norms:
        return [(None, None, None)]
    if len(norms) == 2:
        return [(first, second, None) for first, second in itertools.permutations(norms)]
    if len(norms) == 3:
        return list(itertools.permutations(norms, 3))
    return []


def _norms_fit(roles: _NormRoles, heads: Heads) -> bool:
    """Return True if each norm's weight and groups cover either one head or all of them."""
    q_norm, k_norm, v_norm = roles
    head_dim = heads.head_dim
    # A norm can span all heads only if they lie side by side.
    is_contiguous = heads.kv_stride == head_dim and heads.q_gap == 0
    for norm, num_heads in ((q_norm, heads.num_heads), (k_norm, heads.num_kv_heads)):
        if norm is None:
            continue
        all_heads = num_heads * head_dim
        if len(norm.weight) not in (head_dim, all_heads):
            return False
        if norm.group_size != head_dim and not (is_contiguous and norm.group_size == all_heads):
            return False
    return v_norm is None or v_norm.group_size == len(v_norm.weight) == head_dim
