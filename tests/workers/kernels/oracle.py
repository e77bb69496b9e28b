"""What each operation means, in float64. It shares no code with any kernel set, the reference included.

A result is rounded to the model's dtype wherever the interface calls it rows, and nowhere else.
"""

import functools
import math

import torch

from tests.workers.kernels.operations import LATENT_EPS, Latent, attention_scale, latent_norm, rotations_for, sinks_for


def rounded(values, dtype):
    return values.to(dtype).double()


def product(rows, weight):
    return rows.double() @ weight.double().T


def rms_norm(values, weight, eps):
    values = values.double()
    return values / ((values * values).sum(-1, keepdim=True) / values.shape[-1] + eps).sqrt() * weight.double()


# Each one's bits, and how many of them are the exponent and the mantissa.
SCALE_TYPES = {
    "float32": (32, (8, 23)),
    "bfloat16": (16, (8, 7)),
    "float16": (16, (5, 10)),
    "e4m3": (8, (4, 3)),
    "e8m0": (8, (8, 0)),
}


def small_float(codes, exponent_bits, mantissa_bits):
    sign = 1 - 2 * (codes >> (exponent_bits + mantissa_bits))
    exponent = (codes >> mantissa_bits) % 2**exponent_bits
    fraction = (codes % 2**mantissa_bits).double() / 2**mantissa_bits
    power = 2.0 ** (exponent.clamp(min=1) - (2 ** (exponent_bits - 1) - 1)).double()
    return sign * torch.where(exponent > 0, 1 + fraction, fraction) * power


def weights_of(matrix, quantization, inputs):
    """A matrix's values, read by the layout that `Quantization` documents."""
    if not quantization:
        return matrix.double()
    bits, groups = quantization.bits, inputs // quantization.group
    scale_bits, scale_shape = SCALE_TYPES[quantization.scales]

    def fields(first_word, count, size):
        starts = torch.arange(count) * size
        return (matrix[:, first_word + starts // 32].long() >> starts % 32) % 2**size

    levels = fields(0, inputs, bits)
    codes = fields(inputs * bits // 32, groups, scale_bits)
    scales = small_float(codes, *scale_shape)
    after_scales = inputs * bits // 32 + math.ceil(groups * scale_bits / 32)
    if quantization.scales == "e4m3":
        scales *= small_float(fields(after_scales, 1, 32), 8, 23)
    own = torch.arange(inputs) // quantization.group
    if quantization.floats:
        return small_float(levels, *{4: (2, 1), 8: (4, 3)}[bits]) * scales[:, own]
    zeros = fields(after_scales, groups, bits)[:, own] if quantization.zeros else 2 ** (bits - 1)
    return (levels - zeros) * scales[:, own]


def through_fp8(rows, weights_group):
    """Each run of a row as the nearest e4m3 numbers, on a scale that makes its largest element 448."""
    runs = rows.float().unflatten(1, (-1, math.gcd(weights_group, 128)))
    scales = (runs.abs().amax(2, keepdim=True) * (1 / 448)).clamp(min=2.0**-100)
    levels = (runs / scales).double()
    steps = 2.0 ** (levels.abs().log2().floor().clamp(min=-6) - 3)
    return ((levels / steps).round() * steps * scales).flatten(1)


def through_int8(rows, weights_group):
    """Each run of a row as the nearest whole numbers, on a scale that makes its largest element 127."""
    runs = rows.float().unflatten(1, (-1, math.gcd(weights_group, 128)))
    sizes = runs.abs().amax(2, keepdim=True).clamp(min=2.0**-100).double()
    return ((runs * (127 / sizes).float()).round() * sizes / 127).flatten(1)


def norm_heads(qkv, heads, weights, eps, clip):
    out, start = qkv.double(), 0
    for count, weight in zip((heads.query_heads, heads.kv_heads), weights, strict=False):
        for at in range(start, start + count * heads.dim, len(weight)):
            out[:, at : at + len(weight)] = rms_norm(out[:, at : at + len(weight)], weight, eps)
        start += count * heads.dim
    return out.clamp(-clip, clip) if clip else out


def route(rows, weight, routing, bias=None):
    """Each row's experts, and their weights."""
    all_ids, all_weights = [], []
    for logits in product(rows, weight).tolist():
        experts, size = range(len(logits)), len(logits) // routing.groups
        if routing.sigmoid:
            scores = [1 / (1 + math.exp(-logit)) for logit in logits]
            merits = [scores[e] + (0 if bias is None else bias[e].item()) for e in experts]
        else:
            scores, merits = [math.exp(logit) / sum(map(math.exp, logits)) for logit in logits], logits
        best = 2 if routing.sigmoid else 1
        totals = [sum(sorted(merits[g * size : (g + 1) * size])[-best:]) for g in range(routing.groups)]
        groups = sorted(range(routing.groups), key=lambda g: -totals[g])[: routing.top_groups]
        ids = sorted((e for e in experts if e // size in groups), key=lambda e: -merits[e])[: routing.top_k]
        total = sum(scores[e] for e in ids) if routing.normalizes else 1
        all_ids.append(ids)
        all_weights.append([scores[e] / total * routing.scale for e in ids])
    return torch.tensor(all_ids, dtype=torch.int32), torch.tensor(all_weights, dtype=torch.float64)


def activate(sums, activation):
    if activation.kind == "relu2":
        return sums.clamp(min=0) ** 2
    gate, up = sums.chunk(2, dim=1)
    limit = activation.limit or math.inf
    gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    if activation.kind == "gelu_tanh":
        return gate / 2 * (1 + (math.sqrt(2 / math.pi) * (gate + 0.044715 * gate**3)).tanh()) * up
    if activation.kind == "gpt_oss":
        return gate / (1 + (-activation.alpha * gate).exp()) * (up + 1)
    return gate / (1 + (-gate).exp()) * up


def experts(form, all_parts, rows, ids, rounded_bits=(), through=None):
    """A row for each id that is not negative. Weights that are stored in `rounded_bits` are rounded to the dtype.
    Rows go `through` a function such as `through_fp8` before each matrix.
    """

    def values(matrix, quantization, inputs):
        is_rounded = quantization and quantization.bits in rounded_bits and quantization.name != "nvfp4"
        return rounded(weights_of(matrix, quantization, inputs), rows.dtype if is_rounded else torch.float64)

    def inputs(values, quantization):
        return through(values, quantization.group) if through else values

    outputs = []
    for parts in all_parts:
        *firsts, down = parts[: form.activation.matrices]
        first_bias, down_bias = parts[-1].split([len(firsts) * form.inner, form.width]) if form.biased else (0, 0)
        first = torch.cat([values(own, form.gated, form.width) for own in firsts])
        hidden = activate(product(inputs(rows, form.gated), first) + first_bias, form.activation)
        down = values(down, form.down, form.inner)
        outputs.append(product(inputs(rounded(hidden, rows.dtype), form.down), down) + down_bias)
    return torch.stack([outputs[e][token] for token, own in enumerate(ids.tolist()) for e in own if e >= 0])


def combine(outputs, order, weights):
    """float64 has enough bits that rounding each of its steps gives exactly float32's arithmetic."""
    total = 0
    for places, column in zip(order.T, weights.T, strict=True):
        term = rounded(outputs[places].double() * column.double()[:, None], torch.float32)
        total = rounded(total + term, torch.float32)
    return total


def through_int8_cache(vectors):
    """Each run of 32 elements as multiples of its largest magnitude / 127, which is rounded to bfloat16."""
    runs = vectors.split(32, dim=-1)
    scales = [rounded(run.abs().amax(-1, keepdim=True) / 127, torch.bfloat16).clamp(min=2.0**-100) for run in runs]
    return torch.cat([(run / scale).round() * scale for run, scale in zip(runs, scales, strict=True)], dim=-1)


def attention(heads, inputs, dtype, cached=None):
    """What `run_attention` gives for one sequence: here all at once, with a mask and no cache.

    `cached` gives what a cache makes of each part of an entry, if it does not just round it to the dtype.
    """
    cached = cached or functools.partial(rounded, dtype=dtype)
    length, inputs = len(inputs), inputs.double()
    turns = torch.complex(*rotations_for(heads, length).double().chunk(2, dim=1))[:, None]
    half = turns.shape[2]

    def rotate(vectors):
        turned = torch.complex(vectors[..., :half], vectors[..., half : 2 * half]) * turns
        return torch.cat([turned.real, turned.imag, vectors[..., 2 * half :]], dim=2)

    if isinstance(heads, Latent):
        widths = [heads.heads * heads.rank, heads.heads * heads.rotary, heads.rank, heads.rotary]
        absorbed, turning, latent, key = inputs.split(widths, dim=1)
        queries = torch.cat([absorbed.view(length, heads.heads, -1), rotate(turning.view(length, heads.heads, -1))], 2)
        values = cached(rms_norm(latent, latent_norm(heads), LATENT_EPS)[:, None])
        keys, window, sinks = torch.cat([values, cached(rotate(key[:, None]))], dim=2), 0, None
    else:
        counts = [heads.query_heads, heads.kv_heads, heads.kv_heads]
        queries, keys, values = inputs.view(length, -1, heads.dim).split(counts, dim=1)
        queries, keys, values = rotate(queries), cached(rotate(keys)), cached(values)
        window, sinks = heads.window, sinks_for(heads)
    queries = rounded(queries, dtype)
    distances = torch.arange(length)[:, None] - torch.arange(length)
    is_seen = (distances >= 0) & (distances < (window or length))
    outputs = []
    for head in range(queries.shape[1]):
        kv_head = head * keys.shape[1] // queries.shape[1]
        shares = (product(queries[:, head], keys[:, kv_head]) * attention_scale(heads)).exp() * is_seen
        sink = 0 if sinks is None else sinks[head].double().exp()
        outputs.append(shares @ values[:, kv_head] / (shares.sum(1, keepdim=True) + sink))
    return torch.cat(outputs, dim=1)
