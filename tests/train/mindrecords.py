"""Real MindRecord files. MindSpore writes them in a subprocess, so the tests' process never imports it."""

import pickle
import subprocess
import sys

import numpy as np


def write_mindrecord(path, rows, shards=1):
    """With several shards, the files are `path` with a number after it."""
    write_mindrecords({path: rows}, shards)
    return str(path)


def write_mindrecords(data_sets, shards=1):
    """Writes {path: rows} in one subprocess, as importing MindSpore takes seconds."""
    in_mindspore([(write, str(path), rows, shards) for path, rows in data_sets.items()])


def in_mindspore(calls):
    """Runs each (function of this module, *arguments) in one subprocess, and returns the results."""
    named = [(function.__name__, *arguments) for function, *arguments in calls]
    done = subprocess.run([sys.executable, __file__], input=pickle.dumps(named), capture_output=True, timeout=300)
    assert done.returncode == 0, done.stderr.decode()
    return pickle.loads(done.stdout)


def write(path, rows, shards=1, page_size=1 << 20, rows_per_call=1000):
    """A row's values are numpy arrays, numpy scalars, str or bytes. An array's first axis may vary."""
    from mindspore.mindrecord import FileWriter

    writer = FileWriter(path, shards, overwrite=True)
    writer.set_header_size(1 << 15)  # the defaults make a file of 48 MB or more
    writer.set_page_size(page_size)
    writer.add_schema({name: _field(value) for name, value in rows[0].items()})
    rows = [{name: value if np.ndim(value) else _plain(value) for name, value in row.items()} for row in rows]
    for first in range(0, len(rows), rows_per_call):
        writer.write_raw_data(rows[first : first + rows_per_call])
    writer.commit()


def _field(value):
    if isinstance(value, str | bytes):
        return {"type": "string" if isinstance(value, str) else "bytes"}
    return {"type": value.dtype.name} | ({"shape": [-1, *value.shape[1:]]} if value.ndim else {})


def _plain(value):
    return value if isinstance(value, str | bytes) else value.item()


def read(files):
    import mindspore.dataset

    data = mindspore.dataset.MindDataset(files, shuffle=False)
    return data.get_col_names(), list(data.create_dict_iterator(num_epochs=1, output_numpy=True))


def deal(source, seed, shuffle, shards, epochs):
    """[shard][epoch][place], as MindSpore Transformers asks for it. The source is a size, or files with an `id`."""
    import mindspore

    dealt = []
    for shard in range(shards):
        mindspore.set_seed(seed)
        options = {"shuffle": shuffle, "num_parallel_workers": 1}
        options |= {"num_shards": shards, "shard_id": shard} if shards > 1 else {}
        if isinstance(source, int):
            data = mindspore.dataset.GeneratorDataset(
                [(np.array(number),) for number in range(source)], ["id"], **options
            )
        else:
            data = mindspore.dataset.MindDataset(source, ["id"], **options)
            data.get_col_names()
        data = data.batch(1000)
        data.get_dataset_size()
        iterators = (data.create_dict_iterator(num_epochs=epochs, output_numpy=True) for _ in range(epochs))
        dealt.append([np.concatenate([batch["id"] for batch in batches]).tolist() for batches in iterators])
    return dealt


if __name__ == "__main__":
    pickle.dump([globals()[name](*arguments) for name, *arguments in pickle.load(sys.stdin.buffer)], sys.stdout.buffer)
