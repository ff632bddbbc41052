"""The threads of an epoch: errors reach the loop, and nothing is left behind."""

import gc
import signal
import subprocess
import sys

import pytest

import dz
from dz.store import layout
from tests.loader.stores import ids, loader_threads, numbered
from tests.support import python

ALL = list(range(3001))


@pytest.mark.parametrize(("error", "arrives"), [(ZeroDivisionError, ZeroDivisionError), (StopIteration, RuntimeError)])
def test_an_error_in_a_transform_arrives_after_the_batches_before_it(numbers, error, arrives):
    def failing(batch, rng):
        if batch["id"][0] == 800:
            raise error
        return batch

    seen = []
    with pytest.raises(arrives):
        for batch in numbers.loader(100, transform=failing):
            seen += ids([batch])
    assert seen == ALL[:800] and not loader_threads()


@pytest.mark.parametrize("damage", ["flip", "lose", "cut"])
@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.usefixtures("either_loops")
def test_a_damaged_shard_reaches_the_loop_as_its_own_error(small, tmp_path, damage, shuffle):
    dataset = numbered(tmp_path / "s", 3001)
    shard = tmp_path / "s/train/x/c/3/0"
    data = shard.read_bytes()
    shard.unlink()
    if damage != "lose":
        shard.write_bytes(data[:-9] if damage == "cut" else bytes([data[0] ^ 1]) + data[1:])
    with pytest.raises(dz.CorruptStoreError, match=r'field "x": shard 3'):
        list(dataset.loader(64, shuffle=shuffle))
    assert not loader_threads()


def test_a_loop_that_is_left_early_leaves_no_thread_or_buffer(tmp_path, monkeypatch):
    from dz.loader.buffers import BufferPool
    from dz.loader.fetch import Reply

    monkeypatch.setattr(layout, "CHUNK_BYTES", 1 << 14)
    loader = numbered(tmp_path / "s", 30_000).loader(8, shuffle=True)

    def buffers():
        return [item for item in gc.get_objects() if type(item) in (Reply, BufferPool)]

    gc.collect()
    of_earlier_tests = buffers()
    gc.disable()
    try:
        for _ in loader:
            assert loader_threads()
            break
        assert not loader_threads()
        assert set(map(id, buffers())) <= set(map(id, of_earlier_tests))
    finally:
        gc.enable()


def test_the_interpreter_exits_in_mid_epoch_and_on_ctrl_c(numbers):
    start = f"import dz, time; it = iter(dz.open({numbers._reader.store.url!r})['train'].loader(8, shuffle=True%s))\n"
    assert python(start % "" + "next(it); print('done')", timeout=60) == "done\n"
    stuck = start % ", transform=lambda b, r: (print('stuck', flush=True), time.sleep(600))" + "next(it)"
    with subprocess.Popen([sys.executable, "-c", stuck], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as child:
        child.stdout.readline()
        child.send_signal(signal.SIGINT)
        assert b"KeyboardInterrupt" in child.communicate(timeout=60)[1]
