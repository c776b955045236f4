"""Trains a small transformer on packed code and prose, and resumes it with the same losses.

Both corpora come from Python's standard library, and the tokens are bytes.
"""

import ast
import json
import sysconfig
import tempfile
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pyarrow as pa
import pyarrow.parquet as pq

import hybrid_loader as hl

LENGTH, BATCH, WIDTH, STEPS = 128, 16, 64, 100


def write_corpora(folder):
    """Functions go to JSON lines, and the paragraphs of docstrings to Parquet."""
    code, prose = [], []
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-m]*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.FunctionDef | ast.ClassDef) and (
                doc := ast.get_docstring(node)
            ):
                prose += doc.split("\n\n")
                del node.body[0]
            if isinstance(node, ast.FunctionDef):
                code.append(ast.unparse(node))
    (folder / "code.jsonl").write_text("".join(json.dumps({"text": x}) + "\n" for x in code))
    pq.write_table(pa.table({"text": prose}), folder / "prose.parquet", row_group_size=500)


def tokenize(record):
    return np.frombuffer(record["text"].encode(), np.uint8)


def load(folder):
    """A loader to train on, and one for the held-out part of each corpus."""
    code, prose = hl.json_lines(folder / "code.jsonl"), hl.parquet(folder / "prose.parquet")
    train, held_out = {}, {}
    for name, corpus in {"code": code, "prose": prose}.items():
        most, rest = hl.split(hl.mapped(corpus, tokenize), [0.95, 0.05])
        train[name] = hl.pack(most, LENGTH)
        held_out[name] = hl.Loader(hl.pack(rest, LENGTH), BATCH)
    mixture = hl.mix(train, {"code": 0.7, "prose": 0.3})
    return hl.Loader(mixture, BATCH, shuffle=True), held_out


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, batch):
        segments = batch["segment_ids"]
        same_segment = nn.make_attention_mask(segments, segments, jnp.equal)
        visible = nn.combine_masks(same_segment, nn.make_causal_mask(segments))
        x = nn.Embed(256, WIDTH)(batch["tokens"]) + nn.Embed(LENGTH, WIDTH)(batch["positions"])
        for _ in range(2):
            x += nn.MultiHeadAttention(2)(nn.LayerNorm()(x), mask=visible)
            x += nn.Dense(WIDTH)(nn.relu(nn.Dense(2 * WIDTH)(nn.LayerNorm()(x))))
        return nn.Dense(256)(nn.LayerNorm()(x))


model, optimizer = Transformer(), optax.adam(0.005)


def loss_and_count(params, batch):
    """A token predicts the next in its own segment. Padded rows are segment 0 throughout."""
    logits, segments = model.apply(params, batch)[:, :-1], batch["segment_ids"]
    counts = (segments[:, 1:] > 0) & (segments[:, 1:] == segments[:, :-1])
    targets = batch["tokens"][:, 1:].astype(jnp.int32)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, targets)
    return jnp.stack([losses.sum(where=counts), counts.sum()])


def train_step(trained, batch, mask):
    loss, grads = jax.value_and_grad(lambda x: jnp.divide(*loss_and_count(x, batch)))(
        trained["params"]
    )
    updates, moments = optimizer.update(grads, trained["moments"])
    return {"params": optax.apply_updates(trained["params"], updates), "moments": moments}, loss


def add_losses(carry, batch, mask):
    params, totals = carry
    return params, totals + loss_and_count(params, batch)


def main(folder):
    write_corpora(folder)
    loader, held_out = load(folder)
    params = jax.jit(model.init)(jax.random.key(0), loader.zeros())
    trained = {"params": params, "moments": optimizer.init(params)}
    state = loader.init_state()
    trained, losses, state = loader.scan(train_step, trained, state, steps=STEPS, donate=True)
    print(f"loss at the first step: {losses[0]:.4f}")

    with ocp.CheckpointManager(folder / "checkpoints") as manager:
        data = ocp.args.JsonSave(loader.save_state(state))
        manager.save(
            STEPS, args=ocp.args.Composite(model=ocp.args.StandardSave(trained), data=data)
        )
        manager.wait_until_finished()  # The next scan writes over the arrays that are being saved.
        trained, losses, state = loader.scan(train_step, trained, state, steps=STEPS, donate=True)
        wanted = ocp.args.Composite(
            model=ocp.args.StandardRestore(trained), data=ocp.args.JsonRestore()
        )
        saved = manager.restore(STEPS, args=wanted)

    for name, corpus in held_out.items():
        _, (total, count) = corpus.reduce(add_losses, (trained["params"], jnp.zeros(2)))
        print(f"held-out {name}: perplexity {jnp.exp(total / count):.2f} on {count:.0f} bytes")

    loader, _ = load(folder)
    state = loader.load_state(saved["data"])
    _, again, _ = loader.scan(train_step, saved["model"], state, steps=STEPS, donate=True)
    print("last losses, undisturbed:", losses[-3:])
    print("last losses, resumed:", again[-3:])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
