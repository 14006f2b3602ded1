"""Made-up dumps of NCCL's flight recorder."""

from functools import lru_cache

TENSOR_RANKS = 8


def dump_of(rank, ranks=4, absent=1):
    """One rank never came to the second all-reduce."""
    return _dump([("0", "default_pg", range(ranks), 1, rank != absent)])


def layout_dump(rank, ranks, absent):
    """One rank's tensor group waits for it, and every data-parallel group for one of those."""
    host, place = divmod(rank, TENSOR_RANKS)
    is_near = host == absent // TENSOR_RANKS
    tensor = range(host * TENSOR_RANKS, (host + 1) * TENSOR_RANKS)
    data = range(place, ranks, TENSOR_RANKS)
    return _dump(
        [
            (f"{1 + TENSOR_RANKS + host}", "tp", tensor, 5 - is_near, is_near and rank != absent),
            (f"{1 + place}", "dp", data, 4, not is_near),
        ]
    )


def _dump(groups):
    """A group is its name, description and members, how many all-reduces this rank has finished in
    it, and whether it is in another."""
    entries, config = [], {}
    for id, (name, description, members, finished, is_waiting) in enumerate(groups):
        config[name] = {"name": name, "desc": description, "ranks": _listed(members)}
        entries += [
            {
                "pg_id": id,
                "process_group": (name, description),
                "collective_seq_id": number,
                "p2p_seq_id": 0,
                "profiling_name": "nccl:all_reduce",
                "input_sizes": [[8]],
                "input_dtypes": ["Float"],
                "state": "completed" if number <= finished else "scheduled",
                "retired": number <= finished,
                "is_p2p": False,
                "frames": [{"name": "main", "filename": "/home/train.py", "line": 9}],
            }
            for number in range(1, finished + is_waiting + 1)
        ]
    entries.sort(key=lambda entry: entry["collective_seq_id"])
    return {"version": "2.4", "pg_config": config, "entries": entries}


@lru_cache(maxsize=64)
def _listed(members):
    return str(list(members))
