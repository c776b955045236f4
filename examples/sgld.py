"""Stochastic-gradient Langevin dynamics on host data: 8 chains in one `vmap` and one `scan`.

The model is Bayesian linear regression, whose exact posterior is known.
"""

import jax
import jax.numpy as jnp
import numpy as np

import hybrid_loader as hl

CHAINS, STEPS, BURN_IN = 8, 60_000, 5_000
STEP_SIZE = 1e-5

rng = np.random.default_rng(0)
x = rng.normal(size=(2_000, 3))
y = x @ [1.0, -2.0, 0.5] + rng.normal(size=len(x))
loader = hl.Loader({"x": x, "y": y}, 128, replace=True)


def log_likelihood(weights, batch):
    return jax.scipy.stats.norm.logpdf(batch["y"], batch["x"] @ weights)


def log_posterior(weights, batch):
    """An unbiased estimate from one batch, with a standard normal prior."""
    return loader.num_records * log_likelihood(weights, batch).mean() - weights @ weights / 2


def langevin(carry, batch, mask):
    weights, key = carry
    key, noise_key = jax.random.split(key)
    noise = jax.random.normal(noise_key, weights.shape) * STEP_SIZE**0.5
    weights += STEP_SIZE / 2 * jax.grad(log_posterior)(weights, batch) + noise
    return (weights, key), weights


def run_chain(key):
    data_key, noise_key = jax.random.split(key)
    state = loader.init_state(data_key)
    _, samples, _ = loader.scan(langevin, (jnp.zeros(3), noise_key), state, steps=STEPS)
    return samples[BURN_IN:]


def full_log_likelihood(weights):
    return loader.reduce(
        lambda total, batch, mask: total + log_likelihood(weights, batch).sum(where=mask), 0.0
    )


samples = jax.jit(jax.vmap(run_chain))(jax.random.split(jax.random.key(0), CHAINS))
mean, spread = np.mean(samples, axis=(0, 1)), np.std(samples, axis=(0, 1))
covariance = np.linalg.inv(x.T @ x + np.eye(3))

np.set_printoptions(precision=4, suppress=True)
print("chains' mean:", mean)
print("exact mean:", covariance @ x.T @ y)
print("chains' spread:", spread)
print("exact spread:", np.diag(covariance) ** 0.5)
print(f"log likelihood from reduce: {full_log_likelihood(mean):.2f}")
print(f"log likelihood from NumPy: {-np.sum((y - x @ mean) ** 2 + np.log(2 * np.pi)) / 2:.2f}")
