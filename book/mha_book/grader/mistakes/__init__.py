"""The mistakes that several exercises share. An exercise's own are in its folder.

The names are stable: never rename one. An explanation says what the code does and
where to look. It gives no code.
"""

from mha_book.grader.mistakes import (
    attention,
    cache,
    flash,
    heads,
    masks,
    rope,
    symptoms,
)

TOPICS = (symptoms, attention, masks, heads, rope, cache, flash)
SHARED = {name: mistake for topic in TOPICS for name, mistake in topic.MISTAKES.items()}
