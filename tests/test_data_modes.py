"""Column maps, row limits, bad rows, packs, blocks and the loss of each held-out set."""

import gzip
import itertools
import json
import random
import shlex

import numpy as np
import pytest
import support

import anygauge
from anygauge import InputError
from anygauge.data.datasets.packs import first_fits, knapsacks
from anygauge.data.order import EpochOrder
from anygauge.models.pack import UNTRAINED
from anygauge.training.reporting.reporter import Reporter
from anygauge.training.run.inputs import gather_inputs

ROWS = support.chat_rows(12)


def inputs_of(job):
    return gather_inputs(job, Reporter())


def tokens(job):
    train = inputs_of(job).datasets.train
    return [tuple(part.tolist() for part in train[index]) for index in range(len(train))]


@pytest.fixture
def written(tmp_path):
    return lambda rows, name="own.jsonl": support.write_rows(tmp_path / name, rows)


def test_mapped_columns_and_roles_give_the_same_tokens_and_survive_in_job_yaml(make_job, written):
    clean = tokens(make_job(f"data.train={written(ROWS, 'clean.jsonl')}"))
    flat = written([{"Input": each["instruction"], "a": each["output"], "system": "no"} for each in ROWS[:6]])
    turns = [[{"who": "Q", "says": each["instruction"]}, {"who": "A", "says": each["output"]}] for each in ROWS[6:]]
    chats = {
        "source": str(written([{"talk": each} for each in turns], "chats.jsonl")),
        "columns": {"messages": "talk", "role": "who", "content": "says"},
        "roles": {"user": "Q", "assistant": "A"},
    }
    job = make_job(
        f"data.train=[{flat}, {json.dumps(chats)}]", "data.columns={instruction: input, output: a, system: null}"
    )
    assert tokens(job) == clean
    run = anygauge.train(job, quiet=True).output
    assert tokens(anygauge.load_job(run / "job.yaml")) == clean


def test_a_mapped_text_is_plain_and_a_mapped_column_must_be_there(make_job, written):
    path = written(ROWS)
    assert not inputs_of(make_job(f"data.train={path}", "data.columns.text=output")).datasets.train.has_conversations
    with pytest.raises(InputError, match=r"line 1 .*the column 'reply' is missing"):
        inputs_of(make_job(f"data.train={path}", "data.columns.output=reply"))
    with pytest.raises(InputError, match="'sytem', which no row"):
        inputs_of(make_job(f"data.train={path}", "data.columns.system=sytem"))


@pytest.mark.parametrize("names", [("question", "answer"), ("it's: $(x)", "Réponse"), ("instruction", "response")])
def test_the_suggested_mapping_can_be_pasted(make_job, written, names):
    path = written([{"id": 7} | dict(zip(names, each.values(), strict=True)) for each in ROWS])
    with pytest.raises(InputError) as refusal:
        inputs_of(make_job(f"data.train={path}"))
    (setting,) = shlex.split(str(refusal.value).partition("mean, add ")[2].removesuffix(" to the command."))
    assert tokens(make_job(f"data.train={path}", setting)) == tokens(make_job(f"data.train={written(ROWS)}"))


def test_max_rows_takes_the_start_of_each_source_across_its_files(make_job, written, tmp_path):
    clean = tokens(make_job(f"data.train={written(ROWS)}"))
    for name, rows in (("part-0", ROWS[:3]), ("part-1", [*ROWS[3:5], "broken"]), ("part-2", ["broken"])):
        written(rows, f"{name}.jsonl")
    sources = f"data.train=['{tmp_path}/part-*', {{source: {tmp_path}/own.jsonl, max_rows: 2}}]"
    assert tokens(make_job(sources, "data.max_rows=5")) == clean[:5] + clean[:2]


@pytest.mark.parametrize("rows", [ROWS, [{"text": each["output"]} for each in ROWS]], ids=["rows", "windows"])
def test_bad_rows_stop_the_job_or_are_counted_and_listed(make_job, written, capsys, rows):
    settings = [f"data.train={(path := written(rows))}", "data.seq_len=64"]
    clean = tokens(make_job(*settings))
    path.write_bytes(b'{"cut\n' + path.read_bytes() + b'{"text": "caf\xe9"}\n' + b'{"output": null}\n' * 5)
    with pytest.raises(InputError, match="line 1: not valid JSON"):
        inputs_of(make_job(*settings))
    job = make_job(*settings, "data.skip_bad_rows=true")
    assert tokens(job) == clean
    anygauge.prepare(job)  # from the cache
    said = capsys.readouterr().out
    assert "7 of 19 rows are bad" in said and "line 14: the byte 0xe9 is not UTF-8" in said
    with open(said.partition(" lists them all")[0].rpartition("\n")[2].strip()) as listed:  # noqa: PTH123
        assert [int(line.split()[1].rstrip(":")) for line in listed] == [1, *range(14, 20)]
    with pytest.raises(InputError, match="Every row"):
        inputs_of(make_job(f"data.train={written([{'a': 1}])}", "data.skip_bad_rows=true"))


def test_a_knapsack_takes_the_longest_row_that_fits_and_every_row_once():
    rng = random.Random(0)
    for _ in range(100):
        lengths = [rng.randint(1, 20) for _ in range(rng.randint(0, 30))]
        left = set(range(len(lengths)))
        for pack in knapsacks(lengths, 20):
            room = 20
            for row in pack:
                assert row == max((each for each in left if lengths[each] <= room), key=lambda i: (lengths[i], i))
                left, room = left - {row}, room - lengths[row]
            assert all(lengths[each] > room for each in left)
        assert not left


@pytest.mark.parametrize("across", [True, False])
def test_the_loss_of_packs_equals_transformers(make_job, across):
    rows = [tuple(map(np.array, each)) for each in tokens(make_job("data.seq_len=100"))]
    job = make_job(
        "data.mode=packs", "data.seq_len=100", f"data.attend_across_documents={across}", "train.batch_size=9"
    )
    packs = [tuple(map(np.array, each)) for each in tokens(job)]
    assert 1 < len(packs) < len(rows) and sum(len(ids) for ids, _ in packs) == sum(len(ids) for ids, _ in rows)
    expected = support.reference_loss(support.reference_model("llama"), packs if across else rows).item()
    assert anygauge.train(job, quiet=True).loss == pytest.approx(expected, rel=1e-5)


def test_blocks_are_lines_end_to_end_and_train_like_rows(make_job, tmp_path):
    lines = [*(each["output"] for each in ROWS), "", "red"]
    (path := tmp_path / "lines.txt.gz").write_bytes(gzip.compress("\r\n".join(lines).encode()))
    job = make_job(
        f"data.train={path}", "data.mode=blocks", "data.seq_len=9", "train.batch_size=4", "data.shuffle=false"
    )
    stream = [token for line in lines for token in (*inputs_of(job).template.tokenizer.encode(line), 2)]
    blocks = [stream[start : start + 9] for start in range(0, len(stream) - 8, 9)]
    assert [ids for ids, _ in tokens(job)] == blocks and len(blocks) % 4
    steps = support.metrics(anygauge.train(job, quiet=True).output)
    assert [step["tokens"] for step in steps] == [36] * (len(blocks) // 4) + [len(blocks) % 4 * 9]
    examples = [(np.array(ids), np.ones(9, bool)) for ids in blocks[:4]]
    expected = support.reference_loss(support.reference_model("llama"), examples).item()
    assert steps[0]["loss"] == pytest.approx(expected, rel=1e-5)


def test_a_tokenizer_that_is_set_to_add_bos_starts_each_block_with_it(make_job, written, tmp_path):
    settings = [f"data.train={written([{'text': 'red river ' * 20}] * 2)}", "data.mode=blocks", "data.seq_len=8"]
    plain, marked = (
        tokens(make_job(*settings, f"model.tokenizer={support.save_sentencepiece(tmp_path, add_bos_token=bos)}"))
        for bos in (False, True)
    )
    assert [ids for ids, _ in marked] == [[1, *ids[1:]] for ids, _ in plain] and plain[0][0][0] != 1


def test_disjoint_windows_with_bos_are_torchtitans(make_job, written):
    path = written([{"text": each["output"]} for each in ROWS])
    job = make_job(f"data.train={path}", "data.seq_len=7", "data.windows_overlap=false", "data.add_bos=true")
    encode = inputs_of(job).template.tokenizer.encode
    stream = list(itertools.chain(*([0, *encode(each["output"]), 2] for each in ROWS)))
    assert [ids for ids, _ in tokens(job)] == [stream[start : start + 8] for start in range(0, len(stream) - 7, 8)]


@pytest.mark.parametrize("held_out", ["data.val_size=9", "data.val=[{0}, {1}]"])
def test_each_held_out_set_and_each_source_of_a_split_has_its_own_loss(make_job, written, held_out):
    paths = (
        written(ROWS, "a.jsonl"),
        written([{"prompt": "q", "completion": "seven " * n} for n in range(9)], "b.jsonl"),
    )
    job = make_job("data.train=[{}, {}]".format(*paths), held_out.format(*paths), "train.steps=1")
    examples = [each[index] for each in inputs_of(job).datasets.held_out for index in range(len(each))]
    first = {tuple(ids) for ids, _ in tokens(make_job(f"data.train={paths[0]}"))}
    line = support.metrics(anygauge.train(job, quiet=True).output, "eval_loss")[0]
    for key, wanted in (("eval_loss", (True, False)), ("eval_loss/a.jsonl", (True,)), ("eval_loss/b.jsonl", (False,))):
        own = [each for each in examples if (tuple(each[0]) in first) in wanted]
        assert line[key] == pytest.approx(
            support.reference_loss(support.reference_model("llama"), own).item(), rel=1e-5
        )


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("data.columns.question=instruction", "'question' is not one of instruction, input"),
        ("data.train=[1.10]", "data.train .*needs quotes"),
        ("data.val=[{source: a.csv, colums: {}}]", "^data.val .*a mapping needs `source`, and may have `columns`"),
        ("data.train={source: a.csv, roles: {human: user}}", "in its roles, 'human' is not one of user"),
    ],
)
def test_a_mistyped_mapping_is_explained(make_job, setting, message):
    with pytest.raises(InputError, match=message):
        make_job(setting)


@pytest.mark.parametrize("mode", ["auto", "rows"])
def test_a_compression_bomb_is_refused_before_any_row_is_read(make_job, tmp_path, monkeypatch, mode):
    monkeypatch.setattr("anygauge.data.readers.opening.FREE_EXPANSION_BYTES", 1000)
    (path := tmp_path / "bomb.json.gz").write_bytes(gzip.compress(b"[}" * 10**6))
    with pytest.raises(InputError, match="over 200 times its size"):
        inputs_of(make_job(f"data.train={path}", f"data.mode={mode}"))


def test_first_fit_closes_every_pack_when_a_row_fits_in_none():
    lengths = [6, 7, 3, 3, 5, 4, 2]
    assert list(first_fits(lengths, 10, bins=1)) == [[0], [1, 2], [3, 4], [5, 6]]
    assert list(first_fits(lengths, 10, bins=2)) == [[0, 2], [1, 3], [4, 5], [6]]
    assert list(first_fits([6, 7, 5, 4, 3], 10, bins=99)) == [[0, 3], [1, 4], [2]]


def test_a_larger_pack_holds_the_same_rows_and_gives_the_same_step(make_job, written):
    keys = f"data.train={written(ROWS)}", "data.seq_len=40", "data.attend_across_documents=false", "train.steps=2"
    rows = make_job(*keys, "train.batch_size=12")
    packs = make_job(*keys, "train.batch_size=3", "data.mode=packs", "data.pack_factor=4", "data.pack_bins=4")
    train = inputs_of(packs).datasets.train
    assert train.longest_sequence <= 40 < train.longest <= 160 and len(train) <= 3
    packs.output += "-packs"
    one, other = (support.series(anygauge.train(job, quiet=True).output, "grad_norm") for job in (rows, packs))
    assert [value for _, value in one] == pytest.approx([value for _, value in other], rel=1e-4)


def test_padded_packs_count_their_padding_and_can_be_evaluated_as_rows(make_job, written):
    keys = f"data.train={written(ROWS)}", "data.mode=packs", "data.seq_len=100", "data.pad_packs_to=128"
    train = inputs_of(job := make_job(*keys, "data.val_size=2", "train.steps=1")).datasets.train
    assert train.tokens == 128 * len(train) == sum(len(train[index][0]) for index in range(len(train)))
    run = anygauge.train(job, quiet=True).output
    as_rows = f"data.val={job.data.train}", "data.mode=rows", "data.seq_len=256"
    assert support.command("eval", run, *as_rows).exit_code == 0
    with pytest.raises(InputError, match="at least a pack's 200 tokens"):
        make_job(*keys, "data.pack_factor=2")


def test_keys_of_running_text_are_not_ignored_in_silence(model_folder, written):
    keys = f"model.source={model_folder()}", f"data.train={written(ROWS)}", "data.add_eos=false"
    assert "data.add_eos is for running text" in " ".join(support.command("prepare", *keys).output.split())


def test_joined_documents_are_shifted_first_and_cut_as_torchtitan_cuts_them(make_job, tmp_path):
    rng = random.Random(0)
    shards = [[[rng.randrange(300) for _ in range(rng.choice([1, 2, 5, 6, 7, 30]))] for _ in range(12)] for _ in "ab"]
    for number, shard in enumerate(shards):
        support.write_documents(tmp_path / f"part{number}", shard)
    keys = f"data.train={tmp_path}/part*.idx", "data.mode=joined", "data.seq_len=5", "data.pack_factor=3"
    train = inputs_of(job := make_job(*keys)).datasets.train
    places = [
        (*pair, place % 5 == 0)
        for document in itertools.chain(*shards)
        for place, pair in enumerate(itertools.pairwise(document))
    ]
    found = [
        (token, target, place == 0)
        for index in range(len(train))
        for each in train.segments(index)
        for place, (token, target) in enumerate(zip(each.inputs, each.targets, strict=True))
    ]
    expected = [(*pair, starts or place % 15 == 0) for place, (*pair, starts) in enumerate(places)]
    assert found == expected[: len(places) // 15 * 15] and UNTRAINED not in [target for _, target, _ in found]
    assert train.trained_tokens(np.arange(len(train))) == train.tokens == len(found)
    assert anygauge.train(job, quiet=True).steps
    mock = inputs_of(make_job(*keys, "data.train=mock")).datasets.train
    assert sum(len(each.inputs) for each in mock.segments(7)) == 15


def test_a_sample_is_drawn_from_all_of_its_source_before_the_split(make_job, written):
    def drawn(sample, *more):
        datasets = inputs_of(make_job(f"data.train={{source: {written(ROWS)}, sample: {sample}}}", *more)).datasets
        return sorted(row for each in datasets.all for row in each.selection.tolist())

    assert len(set(drawn(5))) == 5 and drawn(5) != list(range(5)) and drawn(5) != drawn(5, "train.seed=1")
    assert drawn(0.5) == drawn(6) == drawn(6, "data.val_size=2") and drawn(24) == sorted([*range(12)] * 2)
    with pytest.raises(InputError, match=r"Only the rows of data\.train"):
        drawn(5, f"data.val={{source: {written(ROWS)}, sample: 2}}")


def test_an_epochs_short_step_can_be_filled_with_the_first_examples():
    rng = random.Random(0)
    for _ in range(40):
        count, batch, shuffle = rng.randrange(1, 30), rng.randrange(1, 12), rng.random() < 0.5
        order, steps = EpochOrder(count, batch, 0, shuffle, fill_last=True), -(-count // batch)
        expected = [place % count for place in range(steps * batch)]
        for epoch in range(2):
            taken = np.stack([order.at(epoch * steps + step + 1) for step in range(steps)]).flatten().tolist()
            assert (sorted(taken) == sorted(expected)) if shuffle else (taken == expected)
        assert (order.steps_for(2), order.examples_after(steps + 1)) == (2 * steps, (steps + 1) * batch)


def test_an_epochs_short_step_can_be_left_out(make_job, written):
    def order(batch):
        return inputs_of(make_job(f"data.train={written(ROWS)}", f"train.batch_size={batch}", "data.drop_last=1")).order

    assert [len(order(5).at(step)) for step in range(1, 6)] == [5] * 5 and len(order(20).at(2)) == 12
    assert (order(5).steps_for(3), order(5).examples_after(5)) == (6, 25)
    assert order(5).left_after(3)[0].at(np.arange(5)).tolist() == order(5).at(4).tolist()
