"""The exercises. Each module holds one's contract, test inputs and model."""

from mha_book.exercises.backward import Backward
from mha_book.exercises.base import Exercise
from mha_book.exercises.block import Block
from mha_book.exercises.causal_mask import CausalMask
from mha_book.exercises.cross_attention import CrossAttention
from mha_book.exercises.decoder_attention import DecoderAttention
from mha_book.exercises.flash import Flash
from mha_book.exercises.gqa import GQA
from mha_book.exercises.kv_cache import KVCacheStep
from mha_book.exercises.linear_attention import LinearAttention
from mha_book.exercises.merge import Merge
from mha_book.exercises.modern_attention import ModernAttention
from mha_book.exercises.multi_head import CausalLayer, MultiHead
from mha_book.exercises.paged import Paged
from mha_book.exercises.rope import Rope
from mha_book.exercises.sampling import Sampling
from mha_book.exercises.single_head import SingleHead
from mha_book.exercises.sliding_window import SlidingWindow
from mha_book.exercises.softmax import Softmax

_ALL: tuple[type[Exercise], ...] = (
    Softmax,
    SingleHead,
    MultiHead,
    CausalMask,
    CausalLayer,
    SlidingWindow,
    CrossAttention,
    Rope,
    KVCacheStep,
    GQA,
    DecoderAttention,
    Flash,
    Backward,
    Merge,
    Block,
    Sampling,
    ModernAttention,
    LinearAttention,
    Paged,
)
EXERCISES = {exercise.name: exercise for exercise in _ALL}
