"""How the files in `f35487d/` were made. They are never made again: their worth is that released code wrote them.

Run with f35487d, from the root of its checkout: `python -m tests.released.generate`.
"""

import functools
import inspect
import json
import pickle
import shutil
import tarfile
import warnings
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import zarr

import dz
from tests.released import archives, interface, orders, recipes
from tests.released.recipes import APPENDED, BUILT, SERVED, table

ROOT = Path(archives.PLACEHOLDER)


def write_source_files(folder, start, stop):
    rows = table(start, stop)
    arrays = {name: rows[name] for name in ("id", "price", "image")}
    frame = pd.DataFrame({name: rows[name] for name in ("id", "price", "size", "colour", "flag", "time")})
    frame.to_csv(folder / f"plain-{start}.csv", index=False)
    german = frame.assign(time=frame["time"].dt.strftime("%d.%m.%Y"))
    german.to_csv(folder / f"german-{start}.csv", index=False, sep=";", decimal=",", na_rep="-999")
    lines = frame[["id", "price", "colour"]].to_csv(index=False).splitlines()
    lines[20] += ",one,too many"
    lines[30] = "9999,no number,red"
    (folder / f"ragged-{start}.csv").write_text("\n".join(lines) + "\n")
    for colour, group in frame.groupby("colour"):
        partition = folder / f"parquet/year={2000 + start}/colour={colour}"
        partition.mkdir(parents=True)
        group.drop(columns="colour").to_parquet(partition / f"part-{start}.parquet", index=False)
    np.save(folder / f"{start}-id.npy", rows["id"])
    np.save(folder / f"{start}-price.npy", rows["price"])
    np.savez_compressed(folder / f"{start}.npz", **arrays, colour=rows["colour"])
    with h5py.File(folder / f"{start}.h5", "w") as file:
        for name, values in arrays.items():
            file.create_dataset(name, data=values, compression="gzip" if name == "image" else None)
    (folder / f"{start}.pkl").write_bytes(pickle.dumps(arrays, protocol=4))
    for index in range(12):
        sample = folder / f"samples/{rows['colour'][index]}/s{start + index}.npz"
        sample.parent.mkdir(parents=True, exist_ok=True)
        np.savez(sample, **{name: values[index] for name, values in arrays.items()})


def write_sources():
    for name, spans in {"first": [(0, 70), (70, 120)], "later": [APPENDED]}.items():
        folder = ROOT / "sources" / name
        folder.mkdir(parents=True)
        for span in spans:
            write_source_files(folder, *span)
        rows = table(spans[0][0], spans[-1][1])
        group = zarr.open_group(folder / "arrays.zarr", mode="w")
        for key in ("id", "price", "image"):
            group.create_array(key, data=rows[key], chunks=(50, *rows[key].shape[1:]))
    folder, rows = ROOT / "sources/direct", table(*BUILT)
    folder.mkdir()
    np.save(folder / "fortran.npy", np.asfortranarray(rows["image"]))
    np.save(folder / "structured.npy", np.rec.fromarrays([rows["id"], rows["colour"]], dtype="i8,U5"))
    np.save(folder / "mixed-0.npy", rows["id"].astype(">i2"))
    np.save(folder / "mixed-1.npy", rows["id"].astype("<i4"))
    np.savez(folder / "plain.npz", id=rows["id"], price=rows["price"])
    zarr.create_array(folder / "v2.zarr", data=rows["image"], chunks=(32, 1, 3), zarr_format=2)
    archives.set_times(ROOT)


def appended(path, pipeline, compact=False):
    copy = shutil.copytree(path, ROOT / "copy")
    result = recipes.contents(pipeline.write(copy, mode="append", compact=compact))
    shutil.rmtree(copy)
    return result


def record_steps():
    results = {}
    for name in recipes.STEP_NAMES:
        for form, compact in recipes.FORMS.items():
            path = ROOT / f"steps/{name}-{form}"
            store = recipes.step_pipeline(name, BUILT, ROOT).write(path, compact=compact)
            results[name, form] = {
                "built": recipes.contents(store),
                "served": recipes.served(name, store.preprocessor(recipes.FUNCTIONS.get(name))),
                "appended": appended(path, recipes.step_pipeline(name, APPENDED, ROOT), compact),
            }
    return results


def record_sources():
    results, first, later = {}, ROOT / "sources/first", ROOT / "sources/later"
    for name in recipes.SOURCES:
        path = ROOT / "from" / name
        results[name] = {
            "built": recipes.contents(recipes.source_pipeline(name, first).write(path)),
            "appended": appended(path, recipes.source_pipeline(name, later)),
            "placed": recipes.contents(recipes.placed_pipeline(name, first).write(ROOT / "placed")),
        }
        shutil.rmtree(ROOT / "placed")
    return results


def datasets_to_pickle():
    first, direct = ROOT / "sources/first", ROOT / "sources/direct"
    memory, npy = dz.from_numpy(table(*BUILT)), recipes.SOURCES["npy"](first)
    unfitted = memory.target("flag").hash_encode("user", 7).bucketize("size", [1, 4.5]).time_features("time")
    unfitted = unfitted.impute("tag", "constant", value="none").cast("image", "float32").polynomial(["id", "price"])
    unfitted = unfitted.rename({"tag": "word"}).drop("kind")
    pipelines = {
        "npy": npy,
        "npy-one-file": dz.read_npy(first / "0-price.npy"),
        "npy-fortran": dz.read_npy(direct / "fortran.npy"),
        "npy-structured": dz.read_npy(direct / "structured.npy"),
        "npy-mixed-types": dz.read_npy(direct / "mixed-*.npy"),
        "npy-map": npy.map(recipes.doubled),
        "npy-augment": npy.augment(recipes.jittered, 2),
        "npz": dz.read_npz(direct / "plain.npz"),
        "zarr": recipes.SOURCES["zarr"](first),
        "zarr-v2": dz.read_zarr(direct / "v2.zarr"),
        "zarr-of-store": dz.read_zarr(ROOT / "steps/tabular-compact/train"),
        "zip": recipes.SOURCES["zip"](first),
        "memory": memory,
        "memory-pandas": dz.from_pandas(pd.DataFrame({"id": range(30), "word": pd.Categorical(["a", "b"] * 15)})),
        "memory-steps": unfitted.select(x=["user", "size", "time", "polynomial"], word="word", image="image", y="flag"),
        "memory-apply": recipes.step_pipeline("apply", BUILT, ROOT),
    }
    datasets = {name: pipeline.dataset() for name, pipeline in pipelines.items()}
    for name in ("no-step-dense", "one-hot-wide-dense", "tabular-dense", "tabular-compact", "window-table-compact"):
        datasets[name] = dz.open(ROOT / "steps" / name)["train"]
    datasets["subset"] = datasets["tabular-dense"].subset([9, 3, 3, 40, 41, 7, 60])
    datasets["npy-subset"] = datasets["npy"].subset(slice(50, 100, 3))
    return datasets


def record_pickles():
    results = {}

    def save(kind, name, value, suffix=""):
        path = ROOT / f"pickles/{kind}/{name}{suffix}.pickle"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(pickle.dumps(value))
        load = functools.partial(pickle.loads, path.read_bytes())
        results[kind, path.stem] = {"name": name, "contents": recipes.PICKLE_CONTENTS[kind](name, load)}

    datasets = datasets_to_pickle()
    for name, dataset in datasets.items():
        save("dataset", name, dataset)
    for name in ("tabular-compact", "window-table-compact", "zarr", "memory-steps"):
        recipes.dataset_contents(datasets[name])
        save("dataset", name, datasets[name], "-used")

    store = dz.open(ROOT / "steps/tabular-compact")
    save("store", "tabular", store)
    mix = dz.mix([store["train"], store["val"].subset(slice(20))], [3, 1])
    save("mix", "splits", mix)
    save("store", "tabular", store, "-used")
    save("store", "window-table", dz.open(ROOT / "steps/window-table-compact"))

    loaders = {
        "shuffled": store["train"].loader(8, shuffle=True, seed=5),
        "in-order": datasets["no-step-dense"].loader(8, fields=["id", "user"], last_batch="drop"),
        "ranks": store["train"].loader(8, shuffle=True, rank=1, world_size=2, last_batch="pad"),
        "balance": store["train"].loader(8, shuffle=True, balance="y", epoch_size=50),
        "transform": store["train"].loader(8, shuffle=True, transform=recipes.noisy, memory="64MB", threads=2),
        "cache": store["train"].loader(8, shuffle=True, cache=ROOT / "cache", cache_size="100MB"),
        "mix": mix.loader(8, shuffle=True),
        "windows": datasets["window-table-compact"].loader(8, shuffle=True),
        "npy": datasets["npy-map"].loader(8, shuffle=True),
    }
    for name, loader in loaders.items():
        save("loader", name, loader)
        list(loader)
        batches = iter(loader)
        next(batches), next(batches)
        if loader.world_size == 1:  # With ranks, a pass that follows an unfinished one is refused.
            save("loader", name, loader, "-mid-epoch")
        state = loader.state_dict()
        batches.close()
        loader.load_state_dict(state)
        save("loader", name, loader, "-resumed")
    shutil.rmtree(ROOT / "cache")
    save("torch", "shuffled", store["train"].loader(8, shuffle=True).torch())
    save("torch", "device", store["train"].loader(8, shuffle=True).torch(device="cpu"))

    for name in recipes.STEP_NAMES:
        preprocessor = dz.open(ROOT / f"steps/{name}-compact").preprocessor(recipes.FUNCTIONS.get(name))
        save("preprocessor", name, preprocessor)
        preprocessor(table(*SERVED))
        save("preprocessor", name, preprocessor, "-used")
    return results


def record_interface():
    exported = {name: getattr(dz, name) for name in dz.__all__}
    classes = {name: value for name, value in exported.items() if inspect.isclass(value)}
    return {
        "functions": {name: interface.parameters(value) for name, value in exported.items() if name not in classes},
        "classes": {
            name: [
                base.__name__
                for base in value.__mro__[1:]
                if base.__name__ in classes or base in (Exception, UserWarning)
            ]
            for name, value in classes.items()
        },
        "objects": {kind: interface.members(kind, make(ROOT)) for kind, make in interface.OBJECTS.items()},
        "loader options": {
            name: parameter.default
            for name, parameter in inspect.signature(dz.Loader).parameters.items()
            if parameter.kind is parameter.KEYWORD_ONLY
        },
        "commands": {command: interface.command_line(command) for command in interface.COMMANDS},
    }


def write_large_stores():
    # A store's codec cannot shrink bytes that repeat only every 256 kB, so reads are of a real size. The archive can.
    dense = orders.numbered(210_007, 1000)
    dense["padding"] = np.resize(np.random.default_rng(0).integers(0, 256, (256, 1000), np.uint8), (210_007, 1000))
    dz.from_numpy(dense).write(ROOT / "dense")
    dz.from_numpy(orders.numbered(70_000, 1000, first=1_000_000)).write(ROOT / "other")
    dz.from_numpy(orders.numbered(600_000, 120)).write(ROOT / "medium")
    dz.from_numpy(orders.numbered(1_300_000, 27)).write(ROOT / "narrow")
    dz.from_numpy(orders.numbered(600, 250_000)).write(ROOT / "huge")
    rows = orders.numbered(150_000, 1000)
    dz.from_numpy(rows).one_hot("label").write(ROOT / "compact", compact=True)
    series = dz.from_numpy({**rows, "group": rows["id"] // 1000})
    series.window(["id", "padding"], 6, stride=2, by="group").write(ROOT / "windows", compact=True)
    words = np.array(["cat", "dog", "a much longer word " * 5, "é"], object)[rows["id"] % 7 % 4]
    dz.from_numpy({**rows, "word": words}).write(ROOT / "text")


def record_orders():
    results = {}
    for name in orders.CASES:
        make = orders.loader_factory(name, ROOT)
        loader = make()
        epochs = orders.first_epochs(loader)
        state = orders.advance(loader, len(loader) * 3 // 5)
        results[name] = {"epochs": epochs, "state": state, "rest": orders.rest(make(), state)}
        if name in orders.RESHAPED:
            reshaped = make(**orders.NEW_SHAPE)
            reshaped.load_state_dict(state)
            later = orders.advance(reshaped, 1)
            results[name]["reshaped rest"] = orders.rest(make(**orders.NEW_SHAPE), state)
            results[name]["reshaped state"] = later
            results[name]["rest after reshaped state"] = orders.rest(make(), later)
    for path in ROOT.glob("*.npy"):
        path.unlink()
    return results


def pack(name, preset):
    def anonymous(member):
        member.uid, member.gid, member.uname, member.gname, member.mtime = 0, 0, "", "", int(member.mtime)
        return member

    archives.set_times(ROOT)
    with tarfile.open(archives.DATA / f"{name}.tar.xz", "w:xz", preset=preset) as archive:
        for path in sorted(path for path in ROOT.rglob("*") if path.is_file()):
            archive.add(path, path.relative_to(ROOT), filter=anonymous)
    shutil.rmtree(ROOT)


def main():
    warnings.simplefilter("ignore", dz.DzWarning)
    archives.DATA.mkdir()
    ROOT.mkdir()
    write_sources()
    results = {"steps": record_steps(), "sources": record_sources(), "pickles": record_pickles()}
    (ROOT / "recorded.pickle").write_bytes(pickle.dumps(results, protocol=4))
    (archives.DATA / "interface.json").write_text(json.dumps(record_interface(), indent=1) + "\n")
    (archives.DATA / "pickles.json").write_text(json.dumps(list(results["pickles"])) + "\n")
    pack("stores", preset=6)
    write_large_stores()
    (archives.DATA / "orders.json").write_text(json.dumps(record_orders(), indent=1) + "\n")
    pack("large", preset=2)


if __name__ == "__main__":
    main()
