"""The KV cache."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mha_lab import _checks
from mha_lab._checks import cache_input
from mha_lab._torch import cache_gradients, tracing


class KVCache:
    """One layer's keys and values for the tokens seen so far.

    It is for inference, so use it under `torch.no_grad()`. With RoPE its keys are
    already rotated. Appending costs the same however long the history is.

    It belongs to the first layer that writes to it, and remembers which slots that
    layer's `key_mask` hid. A copy or a pickle holds the filled slots and that mask, is
    independent, and belongs to no layer yet.

    Args:
        max_len: Reserve room for this many tokens, and raise beyond it. With
            None the room doubles whenever it runs out.
    """

    _stores: tuple[Tensor, ...]  # keys and values, [B,H_kv,room,d]
    _key_mask: Tensor | None  # [B,n]; any later slots are real
    _link: Tensor | None  # to the first tokens that were cached with gradients on
    _linked_at: int  # the slot at which those start

    def __init__(self, max_len: int | None = None) -> None:
        if max_len is not None:
            max_len = _checks.positive_int("max_len", max_len)
        self.max_len = max_len
        self.reset()

    @property
    def length(self) -> int:
        """The number of tokens held."""
        # `_filled` holds no data, only this shape. torch.compile takes an int that it
        # finds in a module for a constant, and would compile again for each token.
        return self._filled.shape[0]

    @property
    def keys(self) -> Tensor:
        """A detached view of the filled slots, `[B,H_kv,length,d_h]`. Empty if new."""
        return self._view(0)

    @property
    def values(self) -> Tensor:
        """The same for the values, `[B,H_kv,length,d_v]`."""
        return self._view(1)

    @property
    def key_mask(self) -> Tensor | None:
        """`[B,length]`, False for padding. None means that there is none."""
        return self._key_mask_for(self.length)

    @property
    def nbytes(self) -> int:
        """The bytes in the filled slots, keys and values together."""
        return self.keys.nbytes + self.values.nbytes

    def update(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Append `[B,H_kv,T,d]` keys and values; return views of all so far.

        Gradients reach `k` and `v` through those views. They cannot reach tokens that
        an earlier call cached with gradients on, so such a backward pass raises.
        """
        cache_input.check_update(k, v, self._stores, self.length, self.max_len)
        start, stop = self.length, self.length + k.shape[2]
        if not self._stores:
            self._move_in(k[:, :, :0], v[:, :, :0], stop)
        elif self._grows_every_step() or stop > self._stores[0].shape[2]:
            self._move_in(self.keys, self.values, stop)
        for store, new in zip(self._stores, (k, v), strict=True):
            # Through .data, since autograd would take this write to fresh slots
            # for a change to the views that we handed out earlier.
            store.data[:, :, start:stop] = new.detach()
        self._filled = k.new_empty(stop, 0)
        if not tracing.needs_grad(k, v, self._link):
            return self.keys, self.values
        keys = cache_gradients.attach(self.keys, k, self._link)
        values = cache_gradients.attach(self.values, v, self._link)
        if self._link is None:
            self._link, self._linked_at = cache_gradients.link_to(k, v), start
        return keys, values

    def crop(self, length: int) -> None:
        """Keep the first `length` tokens, copying nothing: a rollback.

        Later updates reuse the freed slots, so clone any earlier view that you keep.
        """
        length = cache_input.read_length(length, self.length)
        if length < self.length:
            self._filled = self._filled[:length]
            self._key_mask = self.key_mask
            if length <= self._linked_at:
                self.detach()
            # Now those views may change, so a backward pass through them must fail.
            torch.autograd.graph.increment_version(self._stores)

    def reorder(self, index: Any) -> None:
        """Keep the batch rows `index`, in that order, as beam search does.

        With a `max_len` the rows move in place, so clone any view that you keep.

        Args:
            index: Row numbers, as a 1-D tensor, array or list. They may repeat rows
                or leave some out, which changes `B`.
        """
        index = cache_input.read_index(index, self.keys)
        if not self._stores:
            return
        k, v = self.keys[index], self.values[index]
        # A backward pass may still need the old rows.
        if (
            self.max_len is None
            or self._link is not None
            or len(index) > len(self.keys)
        ):
            self._move_in(k, v, self.length, reserve=self._link is None)
        else:
            self._stores = tuple(store[: len(index)] for store in self._stores)
            self.keys.copy_(k)
            self.values.copy_(v)
        if self._key_mask is not None:
            self._key_mask = self._key_mask[index]

    def detach(self) -> None:
        """Treat the tokens held as constants, as in truncated backpropagation."""
        self._link, self._linked_at = None, 0

    def reset(self) -> None:
        """Forget every token, ready for any layer, and a new batch of any shape."""
        self._stores, self._key_mask = (), None
        self._filled = torch.empty(0, 0)  # [length,0]
        self._owner = torch.zeros((), dtype=torch.int64, device="cpu")  # 0 for nobody
        self.detach()

    def _key_mask_for(self, length: int) -> Tensor | None:
        if self._key_mask is None:
            return None
        return F.pad(self._key_mask, (0, length - self._key_mask.shape[1]), value=True)

    def _view(self, which: int) -> Tensor:
        # Slice rather than mask: an unwritten slot may hold NaN, and 0 × NaN is NaN.
        store = self._stores[which] if self._stores else torch.empty(0, 0, 0, 0)
        return store[:, :, : self.length]

    def _move_in(self, k: Tensor, v: Tensor, needed: int, reserve: bool = True) -> None:
        """Copy k and v into new stores, with room for `needed` tokens or more."""
        room = needed if self._grows_every_step() else 2 * needed
        if self.max_len is not None:
            room = self.max_len if reserve else min(room, self.max_len)
        # A tensor made in inference mode could not be written outside it.
        with torch.inference_mode(False):
            stores = tuple(x.new_empty(*x.shape[:2], room, x.shape[3]) for x in (k, v))
        for store, x in zip(stores, (k, v), strict=True):
            store[:, :, : x.shape[2]] = x.detach()
        self._stores = stores

    def _grows_every_step(self) -> bool:
        # Full or not full, and each new room, would be another graph to compile.
        return self.max_len is None and torch.compiler.is_compiling()

    def __getstate__(self) -> dict[str, Any]:
        # Clone, or the unwritten slots would be saved too.
        filled = (self.keys.clone(), self.values.clone()) if self._stores else ()
        state = vars(self) | {"_stores": filled, "_length": self.length, "_version": 2}
        del state["_filled"], state["_owner"]
        if self._link is not None:  # a graph cannot be copied, but the refusal can
            state["_link"] = self._link.detach().requires_grad_()
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.reset()  # a version 1 pickle holds only max_len, the stores and the length
        vars(self).update(state)
        self._filled = torch.empty(vars(self).pop("_length"), 0)
        if self._stores:
            self._move_in(self.keys, self.values, self.length)

    def __repr__(self) -> str:
        return f"KVCache(length={self.length}, max_len={self.max_len})"
