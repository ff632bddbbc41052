"""Forecasting as the papers do it, in JAX: 96 hours in and 24 out, with 12 months to train on and 4 to validate.

Each sensor has a series of that length, and --size sets how many sensors there are.
"""

import inputs
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import dz

TRAIN_HOURS, VAL_HOURS, HOURS_IN, HOURS_OUT = 8640, 2880, 96, 24
START = np.datetime64("2020-01-01T00", "h")

arguments = inputs.parser(__doc__, "2MB").parse_args()
folder, rng, hours = inputs.folder(arguments, "windows"), np.random.default_rng(0), np.arange(TRAIN_HOURS + VAL_HOURS)
sensors = max(1, arguments.size // (36 * len(hours)))
with open(f"{folder}/sensors.csv", "w") as file:
    for sensor in range(sensors):
        angle, capacity = 2 * np.pi * hours / 24 + sensor, 1 + sensor % 5
        load = capacity * (50 + 10 * np.sin(angle) + 4 * np.sin(2 * angle) + rng.normal(0, 1, len(hours)))
        heat = 15 + 5 * np.cos(angle) + rng.normal(0, 1, len(hours))
        frame = pd.DataFrame({"time": START + hours, "sensor": sensor, "load": load.round(2), "heat": heat.round(2)})
        frame.to_csv(file, header=not sensor, index=False)

# A compact store holds each hour once, and the loader cuts the windows. With lookback, the first forecast of val
# is made from the last hours of train.
store = (
    dz.read_csv(f"{folder}/sensors.csv")
    .split_at("time", {"val": START + TRAIN_HOURS})
    .standardize(["load", "heat"], by="sensor")
    .cast(["load", "heat"], "float32")
    .window(
        ["load", "heat"],
        HOURS_IN,
        by="sensor",
        order="time",
        max_gap="1h",
        target="load",
        horizon=range(1, HOURS_OUT + 1),
        lookback=True,
    )
    .select(x=["load", "heat"], y="target", sensor="sensor")
    .write(f"{folder}/sensors.zarr", "overwrite", compact=True)
)
print(store)
print(
    f"Each sensor has {len(store['train']) // sensors:,} windows in train and {len(store['val']) // sensors:,} in val"
)


@jax.jit
def predict(weights, x):
    return x.reshape(len(x), -1) @ weights


@jax.jit
def step(weights, x, y):
    return weights - 0.1 * jax.grad(lambda weights: jnp.mean((predict(weights, x) - y) ** 2))(weights)


weights, serve = jnp.zeros((2 * HOURS_IN, HOURS_OUT)), store.preprocessor()
loader = store["train"].loader(256, shuffle=True, last_batch="drop")  # One shape, so `step` compiles once.
for epoch in range(1, arguments.epochs + 1):
    for x, y in loader.jax("x", "y"):
        weights = step(weights, x, y)
    squared_error = squared_labels = error_in_kw = 0.0
    for batch in store["val"].loader(4096):
        forecast = np.asarray(predict(weights, batch["x"]))
        squared_error += ((forecast - batch["y"]) ** 2).sum()
        squared_labels += (batch["y"] ** 2).sum()  # Each sensor's mean is 0.
        forecast_kw, true_kw = (serve.inverse("y", y, by=batch["sensor"]) for y in (forecast, batch["y"]))
        error_in_kw += np.abs(forecast_kw - true_kw).sum() / (len(store["val"]) * HOURS_OUT)
    print(f"epoch {epoch}: validation R2 {1 - squared_error / squared_labels:.3f}, mean error {error_in_kw:.2f} kW")
