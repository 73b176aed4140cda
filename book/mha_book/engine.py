"""Chapter 17's inference engine, for transformers models with Llama's block.

Make a `new_engine`, `submit` requests, and `step` until none is waiting or running.
Outside the batch, `speculate` runs speculative decoding on a `Decoder`.
"""

# Written by `make modules`. Edit the cells of book/17_serving.ipynb, not this file.
# ruff: noqa: ANN001, ANN003, ANN201, ANN202, ANN204
# mypy: ignore-errors

import math
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby, pairwise, product
from numbers import Integral
from weakref import WeakKeyDictionary

import torch
from einops import rearrange
from torch.nn.functional import one_hot
from torch.nn.utils.rnn import pad_sequence

from mha_lab import KVCache, attention, paged_attention

# ---- One row, no padding ----


def rope(x, cos, sin):  # chapter 5's rotation, with the model's own cos and sin
    a, b = x.chunk(2, dim=-1)
    return x * cos + torch.cat([-b, a], dim=-1) * sin


@torch.no_grad()
def forward(model, tokens, positions, attend):  # two lists of length T
    x = model.model.embed_tokens(torch.tensor([tokens]))  # [1,T,d_model]
    angles = model.model.rotary_emb(x, torch.tensor([positions]))  # cos and sin
    for layer, block in enumerate(model.model.layers):
        w, h = block.self_attn, block.input_layernorm(x)
        split = partial(rearrange, pattern="1 T (H d) -> 1 H T d", d=w.head_dim)
        q, k, v = split(w.q_proj(h)), split(w.k_proj(h)), split(w.v_proj(h))
        if hasattr(w, "q_norm"):  # Qwen3 normalizes q and k (chapter 15)
            q, k = w.q_norm(q), w.k_norm(k)
        out = attend(layer, rope(q, *angles), rope(k, *angles), v)  # [1,H,T,d_h]
        x = x + w.o_proj(rearrange(out, "1 H T d -> 1 T (H d)"))
        x = x + block.mlp(block.post_attention_layernorm(x))
    return model.model.norm(x)[0]  # model.lm_head turns a row into logits


passed = WeakKeyDictionary()  # model → {its settings: the longest text that matched}


def check_model(model, length=1):
    """Raise unless `forward` reproduces the model on texts of up to this length."""
    settings = repr(vars(model.config)), model.dtype, model.training
    if length <= passed.setdefault(model, {}).get(settings, 0):
        return
    refusal = f"The engine cannot reproduce this {type(model).__name__}"
    if model.dtype.itemsize < 4 or model.device.type != "cpu":
        raise ValueError(
            f"{refusal} in {model.dtype} on {model.device}. It runs on the CPU, and "
            "below float32, rounding alone changes tokens. Pass model.float().cpu()."
        )
    length = max(16, 2 ** math.ceil(math.log2(length)))  # so that checks are rare
    advice = "Use a model with Llama's block, in eval mode, or extend forward()."
    try:
        error, rounding = compare_logits(model, length)
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError) as cause:
        raise ValueError(
            f"{refusal}: the comparison raised {cause!r}. {advice}"
        ) from cause
    # A fixed tolerance would be too tight for a deep model, or too loose for a small
    # random one, whose attention is nearly uniform with or without RoPE.
    if not error <= min(10 * rounding, 1e-3):
        if shorter := passed[model].get(settings):
            advice = f"It matched on {shorter} tokens, so try a shorter request."
        raise ValueError(
            f"{refusal}: on {length} tokens its logits differ from ours by {error:.0e} "
            f"of their size, and rounding explains {rounding:.0e}. It computes "
            "something that forward() does not, such as a sliding window, another "
            f"scale, dropout, or RoPE that depends on the length or the layer. {advice}"
        )
    passed[model][settings] = length


@torch.no_grad()
def compare_logits(model, length):
    """How far our logits are from the model's, and how far rounding moves its own."""
    rng = torch.Generator().manual_seed(0)
    ids = torch.randint(model.config.vocab_size, (1, length), generator=rng)
    caches, hidden = [KVCache() for _ in model.model.layers], []

    def attend(layer, q, k, v):
        return attention(q, *caches[layer].update(k, v), causal=True, backend="sdpa")

    def nudge(module, inputs, x):  # by about one rounding error
        return x * (1 + 1e-7 * torch.randn(x.shape, generator=rng, dtype=x.dtype))

    # In growing chunks, as a cached key must not depend on the text's final length.
    for start, stop in pairwise([0, *(2**i for i in range(2, length.bit_length()))]):
        tokens = ids[0, start:stop].tolist()
        hidden.append(forward(model, tokens, range(start, stop), attend))
    rows = torch.linspace(0, length - 1, min(length, 32)).long()  # logits are large
    ours = model.lm_head(torch.cat(hidden)[rows])
    own = partial(model, ids, logits_to_keep=rows, use_cache=False)
    theirs = own().logits[0]
    with model.model.embed_tokens.register_forward_hook(nudge):
        nudged = own().logits[0]
    model.model.rotary_emb(ours, rows[None, :1])  # position 0 resets dynamic RoPE
    gaps = [(x - theirs).norm(dim=-1).max() for x in (ours, nudged)]
    return [(gap / theirs.norm(dim=-1).max()).item() for gap in gaps]


# ---- The model runner ----


PAGE = 16


@dataclass(eq=False)
class Request:
    tokens: list  # the prompt, and then the reply so far
    max_new: int
    reply: list = field(default_factory=list)
    table: list = field(default_factory=list)  # its pages, in order
    computed: int = 0  # how many of its tokens are in the cache
    chunk: range = range(0)  # the positions that this step computes


def write(pages, batch, x):  # [N,H_kv,PAGE,d_h], and x is [1,H_kv,tokens,d_h]
    page = [r.table[p // PAGE] for r in batch for p in r.chunk]
    slot = [p % PAGE for r in batch for p in r.chunk]
    pages[page, :, slot] = x[0].transpose(0, 1)


def attend_paged(pool, batch, layer, q, k, v):  # q is [1,H,tokens,d_h]
    (k_pages, v_pages), outs = pool[layer], []
    write(k_pages, batch, k)
    write(v_pages, batch, v)
    for T, group in groupby(batch, key=lambda r: len(r.chunk)):
        group = list(group)
        tables = pad_sequence([torch.tensor(r.table) for r in group], batch_first=True)
        lengths = torch.tensor([r.chunk.stop for r in group])  # new tokens included
        q_group, q = q.tensor_split([len(group) * T], dim=2)
        q_group = rearrange(q_group, "1 H (B T) d -> B H T d", T=T)
        out = paged_attention(q_group, k_pages, v_pages, tables, lengths)
        outs.append(rearrange(out, "B H T d -> 1 H (B T) d"))
    return torch.cat(outs, dim=2)


def runner(model, pages):
    check_model(model)
    pool = []
    for block in model.model.layers:
        d_h = block.self_attn.head_dim
        H_kv = block.self_attn.k_proj.out_features // d_h
        shape = 2, pages, H_kv, PAGE, d_h  # keys and values
        pool.append(torch.full(shape, math.nan, dtype=model.dtype))

    def run(batch):  # requests → the next token of each
        tokens = [r.tokens[p] for r in batch for p in r.chunk]
        positions = [p for r in batch for p in r.chunk]
        check_model(model, max(positions) + 1)
        x = forward(model, tokens, positions, partial(attend_paged, pool, batch))
        last = torch.tensor([len(r.chunk) for r in batch]).cumsum(0) - 1
        return model.lm_head(x[last]).argmax(dim=-1).tolist()

    return run


# ---- The block manager ----


class BlockManager:
    def __init__(self, pages):
        self.refs = [0] * pages
        self.free = list(range(pages))  # the longest unused first

    def hold(self, r, page):
        if self.refs[page] == 0:
            self.free.remove(page)
        self.refs[page] += 1
        r.table.append(page)

    def grow(self, r):
        missing = math.ceil(len(r.tokens) / PAGE) - len(r.table)
        if missing > len(self.free):
            return False
        for _ in range(missing):
            self.hold(r, self.pick())
        return True

    def release(self, r):
        for page in reversed(r.table):
            self.refs[page] -= 1
            if self.refs[page] == 0:
                self.free.append(page)
        r.table, r.computed = [], 0

    # Prefix caching will replace these three.
    def pick(self):
        return self.free[0]

    def publish(self, r): ...
    def reuse(self, r): ...


class PrefixCaching(BlockManager):
    def __init__(self, pages):
        super().__init__(pages)
        self.index = {}  # tokens → page
        self.in_use = False  # it serves one engine

    def key(self, r, i):
        return tuple(r.tokens[: (i + 1) * PAGE])

    def publish(self, r):
        for i in range(r.computed // PAGE):
            self.index.setdefault(self.key(r, i), r.table[i])

    def reuse(self, r):
        for i in range((len(r.tokens) - 1) // PAGE):  # not the prompt's last token
            if self.key(r, i) not in self.index:
                break
            self.hold(r, self.index[self.key(r, i)])
            r.computed += PAGE

    def pick(self):
        # False sorts first, so an empty page wins. Else evict the longest free.
        page = min(self.free, key=lambda p: p in self.index.values())
        self.index = {key: p for key, p in self.index.items() if p != page}
        return page


# ---- The scheduler ----


@dataclass
class Engine:
    run: Callable
    blocks: BlockManager
    vocab: int
    stop: int | list | None = None  # the token or tokens that end a reply
    max_batch: int = 3
    budget: int = 32
    static: bool = False
    waiting: deque = field(default_factory=deque)
    running: list = field(default_factory=list)  # oldest first
    check_length: Callable = lambda length: None  # raises if the model fails there

    def __post_init__(self):
        if self.static:  # a static batch prefills all its prompts at once
            self.budget = math.inf
        check_options(self)  # folded below


def new_engine(model, blocks, **options):
    run, checker = runner(model, len(blocks.refs)), partial(check_model, model)
    return Engine(run, blocks, model.config.vocab_size, check_length=checker, **options)


def submit(engine, prompt, max_new):
    prompt = token_ids("A prompt", prompt, engine.vocab)
    if not (prompt and is_count(max_new)):
        raise ValueError(
            "A request needs a prompt, and an integer max_new of 1 or more. "
            f"This has {len(prompt)} tokens, and max_new={max_new!r}."
        )
    slots = len(prompt) + max_new - 1  # the reply's last token is never fed back
    if slots > (room := PAGE * len(engine.blocks.refs)):
        raise ValueError(f"It needs {slots} slots of {room}: shorten it or add pages.")
    engine.check_length(slots)
    engine.waiting.append(Request(prompt, max_new))
    return engine.waiting[-1]


def is_count(n):
    return isinstance(n, Integral) and n >= 1


def token_ids(name, ids, vocab):
    """A list of ints, from one id or from any collection, array or tensor of them."""
    ids = ids.tolist() if hasattr(ids, "tolist") else ids
    ids = ids if isinstance(ids, Iterable) else [ids]
    ids = [x.tolist() if hasattr(x, "tolist") else x for x in ids]
    for x in ids:
        if type(x) is not int or not 0 <= x < vocab:
            raise ValueError(
                f"{name} must be a flat list of token ids, 0 to {vocab - 1}, but holds "
                f"{x!r:.40}. Encode the text with this model's tokenizer."
            )
    return ids


def stop_tokens(engine):
    return [] if engine.stop is None else token_ids("stop", engine.stop, engine.vocab)


def check_options(engine):
    engine.stop = stop_tokens(engine)
    for name, limit in [("budget", engine.budget), ("max_batch", engine.max_batch)]:
        if not (is_count(limit) or limit == math.inf):
            raise ValueError(f"{name}={limit!r}: pass an integer from 1, or math.inf.")
    # A prefix index describes one pool. In another, those pages hold something else.
    if isinstance(engine.blocks, PrefixCaching):
        if engine.blocks.in_use:
            raise ValueError("Another engine has this PrefixCaching: make a new one.")
        engine.blocks.in_use = True


def admit(engine):
    while engine.waiting and len(engine.running) < engine.max_batch:
        if sum(len(r.tokens) - r.computed for r in engine.running) >= engine.budget:
            break  # this step is full
        r = engine.waiting[0]
        engine.blocks.reuse(r)
        if not engine.blocks.grow(r):
            engine.blocks.release(r)
            break  # it waits for pages
        engine.running.append(engine.waiting.popleft())


def make_room(engine):
    for r in list(engine.running):
        while r in engine.running and not engine.blocks.grow(r):
            newest = engine.running.pop()  # this may be r itself
            engine.blocks.release(newest)
            engine.waiting.appendleft(newest)


def step(engine):
    make_room(engine)
    if not (engine.static and engine.running):
        admit(engine)
    batch, left = list(engine.running), engine.budget
    for r in batch:
        r.chunk = range(r.computed, min(len(r.tokens), r.computed + left))
        left -= len(r.chunk)
    for r, token in zip(batch, engine.run(batch) if batch else [], strict=True):
        advance(engine, r, token)
    return batch


def advance(engine, r, token):
    r.computed = r.chunk.stop
    engine.blocks.publish(r)
    if r.computed < len(r.tokens):
        return  # still in the prompt: we know the next token already
    r.tokens.append(token)
    r.reply.append(token)
    if token in stop_tokens(engine) or len(r.reply) >= r.max_new:
        engine.running.remove(r)
        engine.blocks.release(r)


# ---- Speculative decoding ----


def check_vocabularies(sizes):
    if len(sizes := list(dict.fromkeys(sizes))) > 1:
        raise ValueError(
            f"The target's vocabulary has {sizes[0]} tokens, and the draft's "
            f"{sizes[1]}. Use a draft with the same tokenizer and vocabulary size."
        )


def check_round(target, draft, tokens, gamma):
    if not isinstance(tokens, list):  # a tensor would add the guesses to its ids
        raise TypeError(f"tokens is a {type(tokens).__name__}: pass a list of ids.")
    if target is draft:
        raise ValueError("The target and the draft share a cache: make two Decoders.")
    if not (gamma == 0 or is_count(gamma)):
        raise ValueError(
            f"gamma={gamma!r}: it counts guesses, so pass an integer from 0."
        )
    # Here too, or the target may be fed a guess that it has no embedding for.
    decoders = [d for d in (target, draft) if isinstance(d, Decoder)]
    check_vocabularies(d.model.config.vocab_size for d in decoders)
    for decoder in decoders:
        check_tokens(decoder, tokens)
        check_model(decoder.model, len(tokens) + gamma)


def check_tokens(decoder, tokens):
    tokens = token_ids("The text", tokens, decoder.model.config.vocab_size)
    cached = decoder.tokens[: decoder.caches[0].length]
    if len(tokens) <= len(cached) or tokens[: len(cached)] != cached:
        raise ValueError(
            f"The text must be the {len(cached)} tokens that this Decoder has cached, "
            "and at least one more. To go back, crop it or make a new one."
        )
    check_model(decoder.model, len(tokens))
    return tokens


def sample(weights):  # they need not sum to 1
    return torch.multinomial(weights, 1).item()


def verify(guesses, q, p):  # q is [γ,vocab], and p is [γ+1,vocab]
    check_vocabularies([len(p[0]), *map(len, q)])  # only an input check
    for i, x in enumerate(guesses):
        if torch.rand(()) >= p[i][x] / q[i][x]:  # rejected
            return [*guesses[:i], sample((p[i] - q[i]).clamp(min=0))]
    return [*guesses, sample(p[-1])]  # all accepted: one more for free


class Decoder:
    def __init__(self, model, cache=KVCache):
        check_model(model)
        self.model, self.tokens = model, []
        self.caches = [cache() for _ in model.model.layers]

    def attend(self, layer, q, k, v):
        return attention(q, *self.caches[layer].update(k, v), causal=True)

    @torch.no_grad()
    def __call__(self, tokens):  # → probabilities, [new tokens,vocab]
        self.tokens = check_tokens(self, tokens)
        new = range(self.caches[0].length, len(tokens))
        x = forward(self.model, self.tokens[new.start :], new, self.attend)
        return self.model.lm_head(x).softmax(dim=-1)

    def crop(self, length):
        for cache in self.caches:
            cache.crop(min(length, cache.length))


def speculate(target, draft, tokens, gamma):  # → 1 to γ+1 new tokens
    check_round(target, draft, tokens, gamma)
    guesses, q = [], []
    for _ in range(gamma):
        q.append(draft(tokens + guesses)[-1])
        guesses.append(sample(q[-1]))
    p = target(tokens + guesses)[-gamma - 1 :]  # one pass
    new = verify(guesses, q, p)
    for decoder in (target, draft):
        decoder.crop(len(tokens) + len(new) - 1)  # the last is not cached yet
    return new


class Greedy(Decoder):  # all the probability goes to the likeliest token
    def __call__(self, tokens):
        p = super().__call__(tokens)
        return one_hot(p.argmax(dim=-1), p.shape[-1]).float()


class Lookup:  # a draft with no model: prompt lookup
    def __init__(self, vocab):
        self.vocab, self.guesses = vocab, []

    def __call__(self, tokens):
        guess = tokens[-1]  # if nothing matches
        for n, i in product((1, 2, 3), range(3, len(tokens))):
            if tokens[i - n : i] == tokens[-n:]:
                guess = tokens[i]  # the longest match wins, and then the latest
        self.guesses.append(guess)
        return one_hot(torch.tensor([guess]), self.vocab).float()

    def crop(self, length): ...


# ---- An 8-bit cache ----


def quantize(x, bits):
    scale = x.abs().amax(dim=-1, keepdim=True) / (2 ** (bits - 1) - 1)
    scale = scale.clamp(min=1e-4)  # so that a vector of zeros is no 0 / 0
    return (x / scale).round().to(torch.int8), scale.half()


class QuantizedCache:
    def __init__(self, k_bits=8, v_bits=8):
        self.bits, self.parts, self.length = (k_bits, v_bits), ([], []), 0

    def update(self, k, v):  # each [B,H_kv,T,d_h]
        for parts, x, bits in zip(self.parts, (k, v), self.bits, strict=True):
            parts.append(quantize(x, bits))
        self.length += k.shape[2]
        return [torch.cat([n * s.float() for n, s in p], dim=2) for p in self.parts]

    def crop(self, length):
        if length < self.length:
            for parts in self.parts:
                joined = (torch.cat(x, dim=2) for x in zip(*parts, strict=True))
                parts[:] = [tuple(x[:, :, :length] for x in joined)]
            self.length = length
