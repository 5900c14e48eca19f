"""What to write for the parts of `tf.data.Dataset` that `Dataset` lacks."""

ARGUMENTS = {
    "name": "leave it out: errors and `ft.explain` name a step by its line",
    "num_parallel_calls deterministic synchronous use_unbounded_threadpool": (
        "leave it out: clients run in parallel, and each one's elements keep their order"
    ),
    "reshuffle_each_iteration": "a later `repeat` always reshuffles; otherwise change the seed",
    "output_type": "the numbers are int64: convert them with `.map(lambda n: n.astype(dtype))`",
    "seed": "write `key=`, which takes a seed too",
}

ATTRIBUTES = {
    "element_spec": "write `element_type`",
    "as_numpy_iterator": "loop over the dataset itself: its elements are NumPy arrays",
    "cardinality": "write `len(dataset)`, or inside a computation `dataset.reduce(0, lambda n, _: n + 1)`",
    "prefetch cache snapshot with_options options": "leave it out: a dataset is a view of arrays in memory",
    "apply": "call the function on the dataset",
    "from_tensors": "give each array a first axis of 1, and write `Dataset.from_tensor_slices`",
    "from_generator": "stack the elements for `from_tensor_slices`, or give a computation their list",
    "list_files load save": "`ft.simulation.ClientData` reads files, and NumPy saves arrays",
    "interleave": "write `flat_map`, which gives the datasets in turn",
    "window": "write `batch`, or cut the windows with NumPy before `from_tensor_slices`",
    "rebatch": "write `.unbatch().batch(size)`",
    "ragged_batch sparse_batch bucket_by_sequence_length": "write `padded_batch`",
    "shard": "write `.enumerate().filter(lambda i, x: i % num_shards == index).map(lambda i, x: x)`",
    "counter": "write `Dataset.range(start, stop, step)` with a large `stop`",
    "random": "write `Dataset.range(n).map(lambda _, key: ft.ops.random.uniform(key), key=seed)`",
    "sample_from_datasets choose_from_datasets": "join the datasets with `concatenate`, and then `shuffle`",
    "get_single_element": "write `next(iter(dataset))`",
    "scan take_while unique group_by_window rejection_resample": "use `reduce` or `filter`",
    "ignore_errors": "leave the bad elements out with `filter`",
}
