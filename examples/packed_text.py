"""Packs texts of many lengths with Grain, and counts their byte pairs inside `scan`."""

import grain
import jax.numpy as jnp
import numpy as np

import hybrid_loader as hl

rng = np.random.default_rng(0)
words = ["the", "loader", "reads", "a", "block", "while", "device", "computes"]
texts = [" ".join(rng.choice(words, rng.integers(1, 10))) for _ in range(1000)]

tokens = (
    grain.MapDataset.source(texts)
    .shuffle(0)
    .map(lambda text: {"tokens": np.frombuffer(text.encode(), np.uint8)})
    .to_iter_dataset(grain.ReadOptions(0, 0))
)
packed = grain.experimental.FirstFitPackIterDataset(
    tokens, length_struct={"tokens": 128}, num_packing_bins=16
)


def count_pairs(counts, batch, mask):
    """Segment 0 is padding, and a pair must not reach from one text into the next."""
    tokens, segments = batch["tokens"], batch["tokens_segment_ids"]
    real = mask[:, None] & (segments[:, 1:] > 0) & (segments[:, 1:] == segments[:, :-1])
    return counts.at[tokens[:, :-1], tokens[:, 1:]].add(real.astype(int)), mask.any()


with hl.Loader(packed, 8) as loader:
    counts, state, more = jnp.zeros((256, 256), int), loader.init_state(), True
    while more:  # A stream has no length. Past its end, every mask is all false.
        counts, had_rows, state = loader.scan(count_pairs, counts, state, steps=10)
        more = had_rows[-1]

print("pairs counted in scan:", counts.sum())
print("pairs in the texts:", sum(len(text) - 1 for text in texts))
print("the commonest:", repr(bytes(divmod(int(counts.argmax()), 256)).decode()))
