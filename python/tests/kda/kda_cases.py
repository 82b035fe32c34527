"""The one table of cases that every back end runs."""

import dataclasses
import itertools
from collections.abc import Callable

import torch
from torch.nn import functional

FUSED = {
    "use_gate_in_kernel": True,
    "use_qk_l2norm_in_kernel": True,
    "use_beta_sigmoid_in_kernel": True,
    "lower_bound": -5.0,
    "state_v_first": True,
    "output_final_state": True,
}
UNBOUNDED = {"lower_bound": None}
PRECOMPUTED_GATE = {"use_gate_in_kernel": False, "lower_bound": None}
NOTHING_FUSED = PRECOMPUTED_GATE | {"use_qk_l2norm_in_kernel": False, "use_beta_sigmoid_in_kernel": False}
GATES = {"bounded": {}, "unbounded": UNBOUNDED, "precomputed": PRECOMPUTED_GATE}

PER_TOKEN = ("q", "k", "v", "g", "beta", "grad_o")
PER_SEQUENCE = ("initial_state", "grad_state")


@dataclasses.dataclass(frozen=True)
class Case:
    name: str = ""
    tokens: int | tuple[int, ...] = 200  # a tuple is the lengths of packed sequences
    batch: int = 1
    heads: tuple[int, int] = (4, 4)  # H, HV
    sizes: tuple[int, int] = (128, 128)  # K, V
    options: dict = dataclasses.field(default_factory=dict)  # where they differ from FUSED
    changes: tuple[Callable, ...] = ()
    fla_errors: tuple[float, float] = (0, 0)  # of o and the final state, in bfloat16 on an H100
    gate_is_saturated: bool = False
    seed: int = 0

    def runs_on(self, backend):
        return backend.device == "cpu" or self.sizes[0] > 32

    def decodes_on(self, backend):
        return backend.device == "cpu" or (self.sizes[0] in (64, 128, 256) and self.sizes[1] % 64 == 0)

    def build(self, backend):
        """Returns the keywords of a call, and the gradients to send back as grad_o and grad_state."""
        device, dtype = backend
        generator = torch.Generator(device).manual_seed(self.seed)

        def normal(*shape, dtype=dtype):
            return torch.randn(shape, generator=generator, device=device, dtype=dtype)

        def uniform(*shape):
            return torch.rand(shape, generator=generator, device=device)

        x = FUSED | self.options
        is_packed = isinstance(self.tokens, tuple)
        rows = (self.batch, sum(self.tokens) if is_packed else self.tokens)
        (key_heads, heads), (key_size, value_size) = self.heads, self.sizes
        states = (len(self.tokens) if is_packed else self.batch, heads, *self.sizes[:: -1 if x["state_v_first"] else 1])
        x["q"], x["k"] = normal(*rows, key_heads, key_size), normal(*rows, key_heads, key_size)
        x["v"], x["g"] = normal(*rows, heads, value_size), normal(*rows, heads, key_size)
        x["beta"] = normal(*rows, heads)
        x["A_log"], x["dt_bias"] = uniform(heads), uniform(heads * key_size)
        x["initial_state"] = 0.1 * normal(*states, dtype=torch.float32)
        x["grad_o"], x["grad_state"] = normal(*rows, heads, value_size), normal(*states, dtype=torch.float32)
        if is_packed:
            x["cu_seqlens"] = boundaries(self.tokens, device)

        if not x["use_gate_in_kernel"]:
            x["g"], x["A_log"], x["dt_bias"] = functional.logsigmoid(x["g"]) / 8, None, None
        if not x["use_beta_sigmoid_in_kernel"]:
            x["beta"] = x["beta"].sigmoid()
        if not x["use_qk_l2norm_in_kernel"]:
            # Keys are from 0.4 to 1.3 long: past sqrt(2 / beta) the recurrence itself diverges.
            lengths = 0.4 + 0.9 * uniform(*rows, key_heads, 1)
            x["k"] = (functional.normalize(x["k"].float(), dim=-1) * lengths).to(dtype)
        for change in self.changes:
            change(x)
        return x


def boundaries(lengths, device):
    return torch.tensor([0, *itertools.accumulate(lengths)], device=device)


# Changes of value.


def add(**shifts):
    return lambda x: x.update({name: x[name] + shift for name, shift in shifts.items()})


def multiply(**factors):
    return lambda x: x.update({name: x[name] * factor for name, factor in factors.items()})


def fill(**values):
    return lambda x: x.update({name: torch.full_like(x[name], value) for name, value in values.items()})


def without(*names):
    return lambda x: x.update(dict.fromkeys(names))


def each(transform, *names):
    return lambda x: x.update({name: transform(x[name]) for name in names if x.get(name) is not None})


def cast(dtype, *names):
    return each(lambda tensor: tensor.to(dtype), *names)


def keys_near_the_first(noise):
    return each(lambda k: k[:, :1] + noise * k, "k")


def gate_by_channel(strong, slow):
    def change(x):
        x["g"][..., ::2] += strong
        x["g"][..., 1::2] += slow

    return change


def gate_by_token(strong, slow):
    def change(x):
        x["g"] += slow
        x["g"][:, 5::37] += strong - slow

    return change


def zero_tokens(x):
    x["q"][:, 3::11] = 0
    x["k"][:, 5::13] = 0


LONG_MEMORY = add(g=-5)  # the plain inputs forget within a few tokens, which would hide faults between chunks


# Changes of layout. They keep the values, but for `repeated_along`.


def inside_nan(margin):
    """A view with NaN on every side: `margin` elements along the last axis, and one along the others."""

    def transform(tensor):
        margins = [1] * (tensor.ndim - 1) + [margin]
        padded = functional.pad(tensor, [m for m in reversed(margins) for _ in range(2)], value=torch.nan)
        return padded[tuple(slice(m, m + size) for m, size in zip(margins, tensor.shape, strict=True))]

    return transform


def stored_with_swapped(first, second):
    return lambda tensor: tensor.transpose(first, second).contiguous().transpose(first, second)


def every_other(tensor):
    return tensor.repeat_interleave(2, -1)[..., ::2]


def off_alignment(tensor):
    return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)


def repeated_along(axis):
    return lambda tensor: tensor.narrow(axis, 0, 1).expand_as(tensor)


def from_one_projection(x):
    names = ("q", "k", "v", "g")
    parts = torch.cat([x[name].flatten(2) for name in names], 2).split([x[name][0, 0].numel() for name in names], 2)
    x.update({name: part.view(x[name].shape) for name, part in zip(names, parts, strict=True)})


def remembering(name, *changes, **fields):
    """A case whose state lasts for about a hundred tokens."""
    has_raw_gate = fields.get("options", {}).get("use_gate_in_kernel", True)
    return Case(name, changes=(LONG_MEMORY if has_raw_gate else multiply(g=1 / 8), *changes), **fields)


# name, tokens, changes, then FLA's errors with the bounded and with the unbounded gate
_HARD = [
    ("random", 4096, (), (4.1e-3, 2.8e-3), (4.0e-3, 2.9e-3)),
    ("slow decay", 4096, (add(g=-12),), (5.3e-3, 4.5e-3), (5.7e-3, 4.7e-3)),
    ("weak writes", 16384, (fill(g=-8, A_log=0, dt_bias=0), add(beta=-7)), (3.4e-3, 3.3e-3), (3.4e-3, 3.4e-3)),
    ("one repeated key", 1024, (keys_near_the_first(0), add(g=-12, beta=6)), (1.3e-2, 1.9e-2), (1.5e-2, 2.2e-2)),
    ("near-collinear keys", 1024, (keys_near_the_first(0.2), add(g=-12, beta=3)), (1.0e-2, 9.9e-3), (1.1e-2, 1.0e-2)),
    ("gate at its bound", 1024, (add(g=30),), (3.8e-3, 2.3e-3), (3.6e-3, 2.3e-3)),
]
HARD = [
    Case(
        f"hard {name} {gate}",
        tokens,
        options=GATES[gate],
        changes=changes,
        fla_errors=errors,
        gate_is_saturated=name == "gate at its bound",
    )
    for name, tokens, changes, *both_errors in _HARD
    for gate, errors in zip(("bounded", "unbounded"), both_errors, strict=True)
]

GATE_RANGES = [
    *(
        Case(f"strong and slow {axis} {gate}", 300, options=GATES[gate], changes=(mix(*shifts),))
        for axis, mix in (("channels", gate_by_channel), ("tokens", gate_by_token))
        for gate, shifts in (("bounded", (30, -6)), ("unbounded", (200, -6)))
    ),
    remembering("strong and slow channels precomputed", gate_by_channel(-300, 0), options=PRECOMPUTED_GATE),
    remembering("strong and slow tokens precomputed", gate_by_token(-1e4, 0), options=PRECOMPUTED_GATE),
    Case("gate rates as Kimi Linear starts", 300, options=UNBOUNDED, changes=(multiply(A_log=2.8), add(dt_bias=-3))),
    Case("no decay", options=PRECOMPUTED_GATE, changes=(fill(g=0),)),
    # The final state is about 1e-18 of the initial one, and must still be right.
    Case("faint memory", 2048, options=NOTHING_FUSED, changes=(multiply(g=0.2), fill(beta=0))),
]

OPTIONS = [
    *(remembering(f"{gate} gate", options=options) for gate, options in GATES.items()),
    remembering("nothing fused", options=NOTHING_FUSED | {"state_v_first": False}),
    remembering("safe gate", options={"safe_gate": True}),
    remembering("lower bound -1", options={"lower_bound": -1.0}),
    Case("lower bound -20", options={"lower_bound": -20.0}, changes=(multiply(g=3), add(g=-3))),
    remembering("lower bound ignored", options={"use_gate_in_kernel": False, "safe_gate": True}),
    Case(
        "lower bound reached by huge q and k", 100, changes=(add(g=30), multiply(q=1e3, k=1e3)), gate_is_saturated=True
    ),
    remembering("no A_log", without("A_log")),
    remembering("no dt_bias", without("dt_bias"), options=UNBOUNDED),
    remembering("no gate parameters", without("A_log", "dt_bias"), options=UNBOUNDED),
    remembering("unnormalised q and k", multiply(q=4), options={"use_qk_l2norm_in_kernel": False}),
    remembering("large q and k", multiply(q=300, k=300, grad_o=16, grad_state=16)),
    remembering("q and k near the norm's epsilon", multiply(q=2e-4, k=2e-4, grad_o=1 / 64, grad_state=1 / 64)),
    remembering("zero q and k", zero_tokens, multiply(grad_o=1 / 64, grad_state=1 / 64)),
    remembering("precomputed beta", options={"use_beta_sigmoid_in_kernel": False}),
    remembering("negative eigenvalues", options={"allow_neg_eigval": True}),
    remembering("scale", options={"scale": 0.7}),
    remembering("key-first state", options={"state_v_first": False}),
    remembering("no initial state", without("initial_state")),
    remembering("no final state", options={"output_final_state": False}),
    remembering("no states", without("initial_state"), options={"output_final_state": False}),
    remembering("loss on o alone", without("grad_state")),
    remembering("loss on the state alone", without("grad_o")),
    remembering("tuning options", options={"chunk_size": 32, "disable_recompute": True}),
]

TYPES = [
    remembering("float32 g", cast(torch.float32, "g")),
    remembering("float32 g and beta precomputed", cast(torch.float32, "g", "beta"), options=NOTHING_FUSED),
    remembering("float32 g with the widest heads", cast(torch.float32, "g"), heads=(1, 2), sizes=(256, 256)),
    remembering("float16 g and beta", cast(torch.float16, "g", "beta")),
    remembering("bfloat16 g and parameters", cast(torch.bfloat16, "g", "beta", "A_log", "dt_bias")),
    remembering("float64 g and parameters", cast(torch.float64, "g", "beta", "A_log", "dt_bias")),
    remembering("shaped parameters", each(lambda a: a.view(1, 1, 4, -1), "A_log", "dt_bias")),
    remembering("int32 boundaries", cast(torch.int32, "cu_seqlens"), tokens=(70, 130)),
]

SHAPES = [
    *(remembering(f"{tokens} tokens", tokens=tokens, batch=2) for tokens in (0, 1, 2, 15, 16, 17, 63, 64, 65, 129)),
    remembering("empty batch", batch=0),
    remembering("one head", tokens=300, heads=(1, 1), options=PRECOMPUTED_GATE),
    remembering("more heads than multiprocessors", tokens=70, heads=(140, 140), sizes=(64, 64)),
    remembering("grouped heads", heads=(2, 6), batch=2),
    remembering("one key head", heads=(1, 4), sizes=(64, 64), tokens=(90, 110), options=UNBOUNDED),
    *(
        remembering(
            f"heads of {key_size} and {value_size} {'value' if v_first else 'key'}-first",
            sizes=(key_size, value_size),
            options={"state_v_first": v_first} | ({} if v_first else UNBOUNDED),
        )
        for key_size, value_size in (
            (64, 64),
            (64, 128),
            (128, 64),
            (7, 5),
            (33, 100),
            (128, 192),
            (256, 64),
            (256, 256),
        )
        for v_first in (True, False)
    ),
    remembering("heads of 1", sizes=(1, 1), options=NOTHING_FUSED),
]

PACKED = [
    *(remembering(f"packed {gate}", tokens=(130, 55, 64, 1, 27, 200), options=GATES[gate]) for gate in GATES),
    remembering("one packed sequence", tokens=(150,)),
    remembering("empty sequences", tokens=(0, 0, 70, 0, 64, 0, 0, 3, 0)),
    remembering("empty sequences without a state", without("initial_state"), tokens=(0, 70, 0, 9, 0)),
    remembering("only empty sequences", tokens=(0, 0, 0)),
    remembering("one token each", tokens=(1,) * 37),
    remembering("many sequences", tokens=tuple(i * i % 7 for i in range(2100)), heads=(1, 2), sizes=(64, 64)),
]

_PARAMETERS = ("A_log", "dt_bias")
LAYOUTS = [
    remembering("slices of one projection", from_one_projection, batch=2, heads=(2, 4), sizes=(128, 64)),
    remembering("heads before tokens", each(stored_with_swapped(1, 2), *PER_TOKEN), batch=2),
    remembering("tokens before batch", each(stored_with_swapped(0, 1), *PER_TOKEN, *PER_SEQUENCE), batch=2),
    remembering("tokens last", each(stored_with_swapped(1, -1), *PER_TOKEN)),
    remembering("transposed initial state", each(stored_with_swapped(2, 3), "initial_state"), sizes=(64, 128)),
    remembering("transposed state gradient", each(stored_with_swapped(2, 3), "grad_state"), sizes=(128, 64)),
    remembering("NaN all around", each(inside_nan(8), *PER_TOKEN, *PER_SEQUENCE, *_PARAMETERS), tokens=77, batch=2),
    remembering("NaN all around packed", each(inside_nan(8), *PER_TOKEN, *PER_SEQUENCE), tokens=(70, 7)),
    remembering("odd strides", each(inside_nan(1), *PER_TOKEN, *PER_SEQUENCE, *_PARAMETERS), batch=2),
    remembering("odd addresses", each(off_alignment, *PER_TOKEN, *PER_SEQUENCE, *_PARAMETERS)),
    remembering(
        "every other element",
        each(every_other, *PER_TOKEN, *PER_SEQUENCE, *_PARAMETERS, "cu_seqlens"),
        tokens=(70, 130),
    ),
    remembering("expanded over the batch", each(repeated_along(0), "q", "g", "beta", *PER_SEQUENCE), batch=3),
    remembering("expanded over heads and tokens", each(repeated_along(2), "q", "k"), each(repeated_along(1), "g")),
    remembering("negated views", each(lambda x: torch._neg_view(-x), *PER_TOKEN, *PER_SEQUENCE, *_PARAMETERS)),
    remembering("gradient of a sum", each(lambda x: x.new_ones(()).expand_as(x), "grad_o", "grad_state")),
]

# A GPU splits the long sequences here, and takes the gradients of many heads in groups. These states outlast a piece.
_LASTING = (add(g=-12, beta=-3),)
SCHEDULES = [
    *(Case(f"split {gate}", 5003, options=GATES[gate], changes=_LASTING) for gate in ("bounded", "unbounded")),
    Case(
        "split precomputed",
        3000,
        options=NOTHING_FUSED,
        changes=(multiply(g=1e-3, beta=0.05), cast(torch.float32, "g")),
    ),
    Case("split batch", 2400, batch=2, heads=(1, 2), options={"state_v_first": False}, changes=_LASTING),
    Case("split among short ones", (0, 70, 3333, 0, 2310, 500, 1), changes=_LASTING),
    # More than 32 sequences are listed by a kernel of their own.
    Case("split among many", (5, 0, 2400, *range(1, 30), 2310), heads=(1, 1), sizes=(64, 64), changes=_LASTING),
    Case("split among 32", (2310, *range(30), 2400), heads=(1, 1), sizes=(64, 64), changes=_LASTING),
    Case("split batch-invariant", (2500, 30, 4000), options={"batch_invariant": True}, changes=_LASTING),
    Case(
        "split without states",
        2500,
        options={"output_final_state": False},
        changes=(*_LASTING, without("initial_state")),
    ),
    Case("split into many", 20000, heads=(1, 1), sizes=(64, 64), changes=_LASTING),
    *(
        Case(f"split heads of {sizes[0]} and {sizes[1]}", 2500, heads=(2, 2), sizes=sizes, changes=_LASTING)
        for sizes in ((64, 128), (128, 64), (64, 256), (256, 128))
    ),
    *(
        Case(f"split {name}", 4096, changes=changes, fla_errors=errors)
        for name, _, changes, errors, _ in _HARD
        if "key" in name
    ),
    remembering("wide blocks", tokens=(300, 41, 207), heads=(48, 48)),
    remembering("uneven groups of heads", tokens=(50, 20, 90), heads=(35, 70), sizes=(64, 64)),
]

CASES = [*HARD, *GATE_RANGES, *OPTIONS, *TYPES, *SHAPES, *PACKED, *LAYOUTS]
