import json

import pytest
from loader_support import flat, ids_of, numbered, torchrun
from support import run_python

import memferry as mf
from memferry.loader.reading import Reader

WORKER = """
import json, pathlib, sys
import torch, torch.distributed as dist
import torch.distributed.nn  # before there is a group for it to keep; see examples/ddp.py
import memferry as mf

dist.init_process_group("gloo")
columns = {"id": "id", "x": mf.Feature(["id"], dtype="float32")}
loader = mf.Loader(sys.argv[1], 10, columns=columns, shuffle=True)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
epochs = [[], []]
for batches in epochs:
    for batch in loader:
        model(batch["x"]).sum().backward()  # hangs if another rank has run out
        batches.append(batch["id"].tolist())
report = {"device": loader.device.name, "len": len(loader), "epochs": epochs, "state": loader.state_dict()}
pathlib.Path(sys.argv[2], f"{dist.get_rank()}.json").write_text(json.dumps(report))
del model  # or it keeps gloo's threads alive into the interpreter's exit
dist.destroy_process_group()
"""


def test_ddp_sees_every_row_once_in_equally_many_batches(tmp_path):
    source = numbered(tmp_path / "data", [1], [97, 2], [], [13, 8])
    (tmp_path / "worker.py").write_text(WORKER)
    torchrun(3, tmp_path / "worker.py", source, tmp_path)
    reports = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(3)]
    assert [(report["device"], report["len"]) for report in reports] == [
        (f"cpu:{rank}", 5) for rank in range(3)
    ]
    assert reports[0]["state"] == reports[1]["state"] == reports[2]["state"]
    for epoch in range(2):
        batches = [report["epochs"][epoch] for report in reports]
        assert [list(map(len, own)) for own in batches] == [[10, 10, 10, 10, 1], *[[10, 10, 10, 5, 5]] * 2]
        assert sorted(flat(flat(batches))) == list(range(121))
    assert set(flat(reports[0]["epochs"][0])) != set(flat(reports[0]["epochs"][1]))


def test_torchruns_variables_serve_before_a_process_group(tmp_path, monkeypatch):
    source = numbered(tmp_path, [10])
    for name, value in {"RANK": "3", "WORLD_SIZE": "5", "LOCAL_RANK": "1"}.items():
        monkeypatch.setenv(name, value)
    loader = mf.Loader(source, 4)
    gpus = [device for device in mf.devices() if device.kind == "cuda"]
    assert (ids_of(loader), loader.device) == ([[6, 7]], gpus[1 % len(gpus)] if gpus else mf.device("cpu:1"))
    assert mf.prefetch([]).device is loader.device
    assert mf.Loader(source, 4, world_size=1, device="cpu:2").device.name == "cpu:2"
    assert len(mf.Loader(source, 4, world_size=1)) == 3
    monkeypatch.delenv("RANK")
    with pytest.raises(ValueError, match="RANK is not"):
        mf.Loader(source, 4)


def test_a_loader_that_was_made_before_the_job_began_refuses_to_run(cpu, tmp_path, monkeypatch):
    early, whole = mf.Loader(numbered(tmp_path, [10]), 4), mf.Loader(tmp_path, 4, world_size=1)
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(RuntimeError, match="made for rank 0 of 1, and this is now rank 1 of 2"):
        list(early)
    assert flat(ids_of(whole)) == list(range(10))


def test_forked_children_neither_hang_nor_repeat_rows_silently(tmp_path):
    code = f"""
        import os, warnings
        import memferry as mf
        from torch.utils.data import DataLoader, IterableDataset

        loader = mf.Loader({str(numbered(tmp_path, [10] * 100))!r}, 10, device="cpu")
        begun = iter(loader)
        next(begun)

        class Outcomes(IterableDataset):
            def __iter__(self):
                warnings.simplefilter("error", UserWarning)
                for batches in (begun, loader):
                    try:
                        list(batches)
                    except (RuntimeError, UserWarning) as error:
                        yield str(error)

        workers = DataLoader(Outcomes(), None, num_workers=2, timeout=30, multiprocessing_context="fork")
        print(*workers, len(list(begun)), sep="\\n")
    """
    *outcomes, left = run_python(code).splitlines()
    assert ["before a fork" in line for line in outcomes] == [True, True, False, False]
    assert ("2 workers gets all the rows" in outcomes[-1], left) == (True, "99")


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_rank_reads_only_its_share(cpu, tmp_path, monkeypatch, shuffle):
    source, read, groups = numbered(tmp_path, *[[10] * 5] * 8), Reader.read, []
    monkeypatch.setattr(
        Reader, "read", lambda self, pieces, *rest: groups.extend(pieces) or read(self, pieces, *rest)
    )
    ids = flat(ids_of(mf.Loader(source, 7, rank=1, world_size=3, shuffle=shuffle)))
    assert sorted(piece.group for piece in groups) == sorted({row // 10 for row in ids})
    assert len(groups) == 14
