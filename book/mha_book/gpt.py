"""Chapter 14's GPT: a character-level model, with its training and sampling.

Build a `GPT`, `train` it, and write with `generate`, `next_probs` or `beam_search`.
The text is Python's reference manual, unless you give your own.
"""

# Written by `make modules`. Edit the cells of book/14_transformer.ipynb, not this file.
# ruff: noqa: ANN001, ANN201, ANN204
# mypy: ignore-errors

import math
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import nn
from tqdm import tqdm

# ---- Predict the next token ----


def check_characters(string, characters):
    if not isinstance(string, str):
        raise TypeError(f"Got a {type(string).__name__}: pass the text as a string.")
    if unknown := sorted(set(string) - set(characters)):
        raise ValueError(
            f"The vocabulary lacks {unknown[:10]}. Leave them out, or build a model "
            "for your own text: GPT(characters=sorted(set(your_text)))."
        )


def check_length(tokens, least):
    if len(tokens) < least:
        raise ValueError(f"Got {len(tokens)} characters of text: give {least} or more.")


def ids_for(model, string, default):
    """The ids of `string`, or with none `default`, which is a part of the manual."""
    if string is None and getattr(model, "vocabulary", vocabulary) != vocabulary:
        raise ValueError("This model has its own vocabulary: pass string=your_text.")
    ids = default if string is None else encode(string, model)
    check_length(ids, model.T + 1)
    return ids


paragraphs = [" ".join(p.split()) for t in topics.values() for p in t.split("\n\n")]
prose = [p.encode("ascii", "ignore").decode() for p in paragraphs if p.endswith(".")]
text = " ".join(dict.fromkeys(prose))  # drops the repeats

vocabulary = sorted(set(text))
V, cut = len(vocabulary), len(text) * 9 // 10


def encode(string, model=None):  # a model of another text has its own vocabulary
    characters = getattr(model, "vocabulary", vocabulary)
    check_characters(string, characters)
    return torch.tensor([characters.index(character) for character in string])


def decode(ids, model=None):
    characters = getattr(model, "vocabulary", vocabulary)
    return "".join(characters[i] for i in ids)


training, held_out = encode(text[:cut]), encode(text[cut:])

# ---- The block ----


class Attention(nn.Module):
    def __init__(self, d_model, num_heads):
        super().__init__()
        if d_model % num_heads:
            raise ValueError(f"{d_model=} must be a multiple of {num_heads=}.")
        self.num_heads, self.d_h = num_heads, d_model // num_heads
        self.w_q = nn.Linear(d_model, d_model, bias=False)
        self.w_k = nn.Linear(d_model, d_model, bias=False)
        self.w_v = nn.Linear(d_model, d_model, bias=False)
        self.w_o = nn.Linear(d_model, d_model, bias=False)

    def forward(self, x, mask=None):
        B, T, d_model = x.shape
        H, d_h = self.num_heads, self.d_h
        q = self.w_q(x).view(B, T, H, d_h).transpose(1, 2)  # [B,H,T,d_h]
        k = self.w_k(x).view(B, T, H, d_h).transpose(1, 2)
        v = self.w_v(x).view(B, T, H, d_h).transpose(1, 2)
        scores = (q / math.sqrt(d_h)) @ k.transpose(-2, -1)  # [B,H,T,T]
        if mask is not None:
            scores = scores.masked_fill(mask == 0, -math.inf)
        heads = scores.softmax(dim=-1) @ v  # [B,H,T,d_h]
        return self.w_o(heads.transpose(1, 2).contiguous().view(B, T, d_model))


def rms_norm(x):  # over the last axis, d_model
    return x / (x.square().mean(dim=-1, keepdim=True) + 1e-6).sqrt()


def layer_norm(x):
    return rms_norm(x - x.mean(dim=-1, keepdim=True))


class Block(nn.Module):
    def __init__(self, d_model, H):
        super().__init__()
        self.norm_1 = nn.RMSNorm(d_model, eps=1e-6)
        self.attention = Attention(d_model, H)
        self.norm_2 = nn.RMSNorm(d_model, eps=1e-6)
        up = nn.Linear(d_model, 4 * d_model, bias=False)
        down = nn.Linear(4 * d_model, d_model, bias=False)
        self.mlp = nn.Sequential(up, nn.ReLU(), down)

    def forward(self, x, mask):  # [B,T,d_model], in and out
        x = x + self.attention(self.norm_1(x), mask)
        return x + self.mlp(self.norm_2(x))


# ---- The model ----


class GPT(nn.Module):
    def __init__(self, block=Block, L=2, T=32, d_model=64, H=4, characters=None):
        super().__init__()
        self.vocabulary = list(characters or vocabulary)
        V = len(self.vocabulary)
        self.embed = nn.Embedding(V, d_model)
        self.position = nn.Embedding(T, d_model)
        self.blocks = nn.ModuleList(block(d_model, H) for _ in range(L))
        self.norm = nn.RMSNorm(d_model, eps=1e-6)
        self.lm_head = nn.Linear(d_model, V, bias=False)
        self.T = T
        self.register_buffer("mask", torch.ones(T, T).tril())

    def forward(self, ids):  # [B,T]
        T = ids.shape[1]
        if T > self.T:
            raise ValueError(f"Got {T} tokens: pass at most the last {self.T}.")
        x = self.embed(ids) + self.position.weight[:T]  # [B,T,d_model]
        for block in self.blocks:
            x = block(x, self.mask[:T, :T])
        return self.lm_head(self.norm(x))  # [B,T,V]


def loss_on(model, windows):  # [B,T+1]
    logits, targets = model(windows[:, :-1]), windows[:, 1:]
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


@torch.no_grad()
def held_out_loss(model, string=None):  # unfold cuts the text into windows, T apart
    windows = ids_for(model, string, default=held_out).unfold(0, model.T + 1, model.T)
    return loss_on(model, windows).item()


@torch.no_grad()
def generate(model, prompt, n, to_probs=lambda z: z.softmax(-1), B=1, seed=0):
    rng = torch.Generator().manual_seed(seed)
    check_length(prompt, 1)
    ids = encode(prompt, model).expand(B, -1)
    for _ in range(n):
        logits = model(ids[:, -model.T :])[:, -1]  # [B,V]
        drawn = torch.multinomial(to_probs(logits), 1, generator=rng)  # [B,1]
        ids = torch.cat([ids, drawn], dim=1)
    return [decode(row, model) for row in ids]


# ---- Train it ----


def train(model, steps, warmup=100, watch=lambda step: None, string=None):
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), fused=True)
    windows = ids_for(model, string, default=training).unfold(0, model.T + 1, 1)
    for step in tqdm(range(1, steps + 1), "training", leave=False):
        rising, falling = step / max(warmup, 1), 2 * (1 - step / steps)
        optimizer.param_groups[0]["lr"] = 0.01 * min(rising, 1, falling)
        loss = loss_on(model, windows[torch.randint(len(windows), (32,))])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        watch(step)


# ---- What each part is for ----


class NoAttention(Block):
    def forward(self, x, mask):
        return x + self.mlp(self.norm_2(x))


class NoResiduals(Block):
    def forward(self, x, mask):
        x = self.attention(self.norm_1(x), mask)
        return self.mlp(self.norm_2(x))


class PostNorm(Block):
    def forward(self, x, mask):
        x = self.norm_1(x + self.attention(x, mask))
        return self.norm_2(x + self.mlp(x))


# ---- Choosing the next token ----


def check_settings(logits, temperature, top_k, top_p):
    if not 0 <= temperature < math.inf:
        raise ValueError(
            f"{temperature=}: pass a finite number above 0, or 0 for greedy."
        )
    if top_k is not None and not (top_k >= 1 and hasattr(top_k, "__index__")):
        raise ValueError(f"{top_k=}: pass an integer from 1, or None to keep all.")
    if top_p is not None and not 0 < top_p <= 1:
        raise ValueError(f"{top_p=}: pass a number in (0, 1], or None to keep all.")
    if not (logits.is_floating_point() and logits.amax(dim=-1).isfinite().all()):
        raise ValueError("Logits must be floats, with no NaN, +inf or row of all -inf.")


def next_probs(logits, temperature=1.0, top_k=None, top_p=None):  # [B,V] → [B,V]
    check_settings(logits, temperature, top_k, top_p)  # defined just above
    if temperature == 0:  # greedy is top-k with k = 1
        temperature, top_k = 1, 1
    # Of equal logits, a stable sort puts the lowest id first, as argmax does.
    ranked, order = logits.double().sort(dim=-1, descending=True, stable=True)
    ranked = ranked - ranked[..., :1]  # subtract the max, as softmax does
    ranked = ranked / temperature
    if top_k is not None:
        ranked[..., top_k:] = -math.inf
    if top_p is not None and top_p < 1:
        probs = ranked.softmax(dim=-1)
        ahead = probs.cumsum(dim=-1) - probs  # the total of the likelier tokens
        ranked[ahead >= top_p] = -math.inf
    probs = ranked.softmax(dim=-1).to(logits.dtype)
    return torch.empty_like(logits).scatter(-1, order, probs)  # back to their ids


@torch.no_grad()
def beam_search(model, prompt, n, beams):
    check_length(prompt, 1)
    if beams < 1:
        raise ValueError(f"{beams=}: pass 1 or more.")
    ids, totals = encode(prompt, model)[None], torch.zeros(1)
    for _ in range(n):
        log_probs = model(ids[:, -model.T :])[:, -1].log_softmax(-1)  # [beams,V]
        extended = (totals[:, None] + log_probs).flatten()
        totals, best = extended.topk(min(beams, len(extended)))
        beam, token = torch.unravel_index(best, log_probs.shape)
        ids = torch.cat([ids[beam], token[:, None]], dim=1)
    return decode(ids[0], model), totals[0].item()
