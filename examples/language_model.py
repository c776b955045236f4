"""Trains a small transformer for an epoch of compressed raw text, which it tokenises only once.

python examples/language_model.py                   # on text from Python's standard library
python examples/language_model.py --text "s3://corpus/*.jsonl.gz" --tokens s3://work/tokens \\
    --checkpoints run                               # goes on from the latest checkpoint in run/

Each line of the text is a JSON object with a "text". The tokens are its bytes.
"""

import argparse
import ast
import gzip
import hashlib
import json
import os
import signal
import sysconfig
import tempfile
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp

import hybrid_loader as hl

LENGTH, BATCH, WIDTH, SAVE_EVERY = 128, 16, 64, 40
tokenised = []


def tokenize(records):
    tokenised.append(len(records))
    return [np.frombuffer(record["text"].encode(), np.uint8) for record in records]


def load(text, folder):
    """A loader to train on, and one for the held-out documents."""
    tokens = hl.prepare(hl.json_lines(text), tokenize, folder, batched=True)
    print(f"tokenised {sum(tokenised)} documents of {len(tokens)}")
    train, held_out = hl.split(tokens, [0.95, 0.05])
    loader = hl.Loader(hl.pack(train, LENGTH), BATCH, shuffle=hl.ChunkShuffle())
    return loader, hl.Loader(hl.pack(held_out, LENGTH), BATCH)


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, batch):
        segments = batch["segment_ids"]
        same_segment = nn.make_attention_mask(segments, segments, jnp.equal)
        visible = nn.combine_masks(same_segment, nn.make_causal_mask(segments))
        x = nn.Embed(256, WIDTH)(batch["tokens"]) + nn.Embed(LENGTH, WIDTH)(batch["positions"])
        x += nn.MultiHeadAttention(2)(nn.LayerNorm()(x), mask=visible)
        x += nn.Dense(WIDTH)(nn.relu(nn.Dense(2 * WIDTH)(nn.LayerNorm()(x))))
        return nn.Dense(256)(nn.LayerNorm()(x))


model, optimizer = Transformer(), optax.adam(0.005)


def loss_and_count(params, batch, mask):
    """Each token predicts the next one in its own segment. Padding is segment 0."""
    logits, segments = model.apply(params, batch)[:, :-1], batch["segment_ids"]
    counts = (segments[:, 1:] > 0) & (segments[:, 1:] == segments[:, :-1]) & mask[:, None]
    targets = batch["tokens"][:, 1:].astype(jnp.int32)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, targets)
    return jnp.stack([losses.sum(where=counts), counts.sum()])


def train_step(trained, batch, mask):
    loss, grads = jax.value_and_grad(lambda x: jnp.divide(*loss_and_count(x, batch, mask)))(
        trained["params"]
    )
    updates, moments = optimizer.update(grads, trained["moments"])
    return {"params": optax.apply_updates(trained["params"], updates), "moments": moments}, loss


def add_losses(carry, batch, mask):
    params, totals = carry
    return params, totals + loss_and_count(params, batch, mask)


@jax.jit
def initialize(batch):
    params = model.init(jax.random.key(0), batch)
    return {"params": params, "moments": optimizer.init(params)}


def train(loader, manager, die_at):
    trained, state = initialize(loader.zeros()), loader.init_state()
    if step := manager.latest_step() or 0:
        wanted = {"model": ocp.args.StandardRestore(trained), "data": ocp.args.JsonRestore()}
        saved = manager.restore(step, args=ocp.args.Composite(**wanted))
        trained, state = saved["model"], loader.load_state(saved["data"])
    while steps := min(SAVE_EVERY, loader.steps_per_epoch - step):
        trained, losses, state = loader.scan(train_step, trained, state, steps=steps, donate=True)
        step += steps
        values = b"".join(np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(trained))
        digest = hashlib.sha256(values).hexdigest()[:16]
        print(f"step {step}: loss {losses[-1]:.4f}, parameters {digest}", flush=True)
        if die_at and step >= die_at:
            os.kill(os.getpid(), signal.SIGKILL)
        items = ocp.args.StandardSave(trained), ocp.args.JsonSave(loader.save_state(state))
        manager.save(step, args=ocp.args.Composite(model=items[0], data=items[1]))
        manager.wait_until_finished()  # The next scan writes over the arrays that are being saved.
    return trained["params"]


def write_corpus(folder):
    """Writes the paragraphs of some docstrings to four files, and returns a pattern for them."""
    paragraphs = []
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-m]*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                paragraphs += (ast.get_docstring(node) or "").split("\n\n")
    lines = [json.dumps({"text": text}) + "\n" for text in paragraphs if text]
    for number in range(4):
        with gzip.open(folder / f"{number}.jsonl.gz", "wt") as file:
            file.writelines(lines[number::4])
    return folder / "*.jsonl.gz"


def main(args, scratch):
    loader, held_out = load(args.text or write_corpus(scratch), args.tokens or scratch / "tokens")
    with ocp.CheckpointManager(os.path.abspath(args.checkpoints or scratch / "run")) as manager:
        params = train(loader, manager, args.die_at)
    _, (total, count) = held_out.reduce(add_losses, (params, jnp.zeros(2)))
    print(f"held-out perplexity {jnp.exp(total / count):.2f} on {count:.0f} bytes")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", help="a path, glob or URL of JSON lines files")
    parser.add_argument("--tokens", help="a folder or URL in which to keep the tokens")
    parser.add_argument("--checkpoints", help="a local folder for checkpoints")
    parser.add_argument("--die-at", type=int, help="kill the process after this step, unsaved")
    with tempfile.TemporaryDirectory() as scratch:
        main(parser.parse_args(), Path(scratch))
