"""Fine-tunes on texts of many lengths, stops in mid-epoch, and resumes to the same parameters.

The texts are docstrings from Python's standard library, and the tokens are bytes. The model
learns which module a docstring is from. It starts from random weights, to spare a download.
"""

import ast
import hashlib
import pickle
import sysconfig
import tempfile
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import optax

import hybrid_loader as hl

MODULES = "_pydecimal", "mailbox", "tarfile", "turtle"
BATCH, LONGEST, MULTIPLE, EPOCHS = 16, 256, 64, 4


def read_docstrings():
    for label, module in enumerate(MODULES):
        tree = ast.parse(Path(sysconfig.get_path("stdlib"), f"{module}.py").read_bytes())
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef) and (text := ast.get_docstring(node)):
                yield {"tokens": np.frombuffer(text.encode()[:LONGEST], np.uint8), "label": label}


def pad(records):
    """Rounds the length up, and fills a short batch, so that `jit` sees only a few shapes."""
    length = -(-max(len(x["tokens"]) for x in records) // MULTIPLE) * MULTIPLE
    tokens, labels = np.zeros((BATCH, length), np.uint8), np.full(BATCH, -1)
    for row, record in enumerate(records):
        tokens[row, : len(record["tokens"])], labels[row] = record["tokens"], record["label"]
    return {"tokens": tokens, "label": labels}


def load(records):
    sampler = hl.by_length([len(x["tokens"]) for x in records], BATCH)
    return hl.Loader(records, BATCH, sampler=sampler, collate=pad)


class Classifier(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        """Averages the embeddings of a text's pairs of bytes."""
        pairs = (tokens[:, :-1].astype(int) * 61 + tokens[:, 1:]) % 4096
        features, is_real = nn.Embed(4096, 16)(pairs), tokens[:, 1:, None] > 0
        return nn.Dense(len(MODULES))((features * is_real).sum(1) / is_real.sum(1).clip(1))


model, optimizer, shapes = Classifier(), optax.adam(0.03), set()


@jax.jit
def train_step(trained, batch):
    def loss(params):
        logits, labels = model.apply(params, batch["tokens"]), batch["label"]
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels.clip(0))
        return losses.mean(where=labels >= 0)

    shapes.add(batch["tokens"].shape)  # It runs only when jit traces.
    updates, moments = optimizer.update(jax.grad(loss)(trained["params"]), trained["moments"])
    return {"params": optax.apply_updates(trained["params"], updates), "moments": moments}


def train(loader, checkpoint, stop_at=None):
    """Goes on from the checkpoint if there is one, and writes one if it stops early."""
    batches = iter(loader)
    if checkpoint.exists():
        trained, place = pickle.loads(checkpoint.read_bytes())
        batches.set_state(place)  # It gives the rest of that epoch, and later loops follow on.
    else:
        params = jax.jit(model.init)(jax.random.key(0), np.ones((1, MULTIPLE), np.uint8))
        trained = {"params": params, "moments": optimizer.init(params)}
    while loader.epoch <= EPOCHS:
        for batch in batches:
            trained = train_step(trained, batch)
            if (place := batches.get_state())["step"] == stop_at:
                checkpoint.write_bytes(pickle.dumps((trained, place)))
                return None
        batches = iter(loader)
    return trained["params"]


def fingerprint(params):
    values = b"".join(np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(params))
    return hashlib.sha256(values).hexdigest()[:16]


def main(checkpoint):
    records, held_out = hl.split(list(read_docstrings()), [0.8, 0.2])
    loader = load(records)
    params = train(loader, checkpoint)
    print("undisturbed:", fingerprint(params))

    train(load(records), checkpoint, stop_at=2 * len(loader) + 7)
    print(f"stopped after 7 of the {len(loader)} batches of the third epoch")
    print("resumed:", fingerprint(train(load(records), checkpoint)))

    shuffled = hl.Loader(records, BATCH, shuffle=True, collate=pad)
    for name, batches in {"by length": loader, "shuffled": shuffled}.items():
        tokens = np.concatenate([batch["tokens"].ravel() for batch in batches])
        print(f"real tokens, {name}: {np.mean(tokens > 0):.0%}")
    print("shapes compiled:", len(shapes))
    predict = jax.jit(lambda tokens: model.apply(params, tokens).argmax(1))
    right = sum(np.sum(np.equal(predict(x["tokens"]), x["label"])) for x in load(held_out))
    print(f"held-out accuracy: {right / len(held_out):.0%}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder) / "checkpoint.pickle")
