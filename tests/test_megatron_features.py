"""Megatron's other programs, its later models and optimizers, and MindSpeed's fine-tuning."""

import json
import shlex

import numpy as np
import pytest
import support
import torch
from test_implementation import as_the_first_release_wrote_it
from test_megatron import BASE, LATENT, LLAMA, SIZES, assert_converts, changes, flags, spec

import anygauge
from anygauge import InputError, load_job
from anygauge.data.datasets.indexed import write_indexed
from anygauge.training.reporting.reporter import Reporter
from anygauge.training.run.inputs import gather_inputs

EXPERTS = "--num-experts 8 --moe-ffn-hidden-size 16"
MINDSPEED = "--spec mindspeed_llm.tasks.models.spec.{}_spec layer_spec".format
TUNING = "--stage sft --is-instruction-dataset --seq-length 12 --lr 1e-2 --micro-batch-size 2 --split 100,0,0"
DELTA_NET = "--qk-layernorm --linear-key-head-dim 8 --linear-value-head-dim 8 --linear-num-key-heads 2"
LONGCAT = (
    f"{LLAMA} {LATENT} {EXPERTS} {MINDSPEED('longcat')} --q-lora-rank 8 --num-zero-experts 4 --moe-router-topk 3 "
    "--enable-mla-scale-q-lora --enable-mla-scale-kv-lora --moe-router-load-balancing-type softmax_topk"
)
SKIP = -100


def inputs_of(job):
    return gather_inputs(job, Reporter())


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("--vocab-file bert-vocab.json", "pretrain_bert.py"),
        ("--vocab-file vocab.txt", "pretrain_bert.py"),
        ("--bert-no-binary-head", "BERT or T5"),
        ("--img-h 224 --img-w 224 --patch-dim 16", "sees images"),
        ("--num-experts 4 --moe-router-force-biased 0.5", "an uneven load"),
        (
            LONGCAT.replace("--enable-mla-scale-q-lora", "--norm-topk-prob"),
            "in enable_mla_scale_q_lora, norm_topk_prob",
        ),
        (f"{LLAMA} {LATENT} {EXPERTS} --num-zero-experts 4", "differs in num_zero_experts"),
        (f"{EXPERTS} --moe-expert-capacity-factor 1 --moe-token-drop-policy position", "These are: probs"),
        (f"{EXPERTS} --moe-expert-capacity-factor 1 --norm-topk-prob", "with norm_topk_prob"),
        ("--mtp-num-layers 1", "needs rope or none"),
        ("--softmax-type learnable", "nearest family with such options is"),
        ("--enable-dsa-indexer", "only with multi_latent_attention"),
        (f"{LATENT} --q-lora-rank 8 --enable-dsa-indexer --index-topk-freq 4", "otherwise GLM-5"),
        ("--optimizer muon --muon-scale-mode unit_rms_norm", "These are: spectral, shape_scaling"),
        ("--step-batch-size-schedule '0:2 64:4 640:6'", "equal distances"),
        ("--stage sft --reset-attention-mask --prompt-type qwen", "Use neat_pack"),
        ("--stage dpo --dpo-loss-type ipo", "this loss for DPO"),
        ("--stage sft --data-path rows.json --prompt-type magistral", "lack this template"),
        ("--lora-target-modules linear_kv", "only linear_qkv"),
        ("--sft", "These are: default"),
    ],
)
def test_what_would_be_another_run_is_refused(more, message):
    with pytest.raises(InputError, match=message):
        flags(more, BASE.replace("--mock-data", ""))


def test_gpt2s_files_are_no_sign_of_bert():
    assert flags("--vocab-file vocab --merge-file merges").model.source == "gpt"
    assert flags("--vocab-file gpt2-vocab.json").model.source == "gpt"


MODELS = {
    "glm4": (f"{LLAMA} {MINDSPEED('gemma2')} --post-norm --use-glm-rope --rotary-percent 0.5", "post_mlp_layernorm"),
    "glm4_moe": (
        f"{LLAMA} {EXPERTS} --moe-router-score-function sigmoid --moe-router-num-groups 4 --moe-router-group-topk 1 "
        "--first-k-dense-replace 1 --qk-layernorm --add-qkv-bias --mtp-num-layers 1",
        "eh_proj",
    ),
    "gemma2": (
        f"{LLAMA.replace('--swiglu', '--gelu-tanh')} {MINDSPEED('gemma2')} --post-norm --input-embeds-norm "
        "--output-logit-softcapping 30 --interleave-sliding-window 4",
        "pre_feedforward_layernorm",
    ),
    "gpt_oss": (
        f"{LLAMA.replace('--disable-bias-linear', '').replace('--swiglu', '--quick-geglu')} {EXPERTS} "
        "--glu-linear-offset 1 --softmax-type learnable --window-size 3,0 --window-attn-skip-freq 2 "
        "--activation-func-clamp-value 7",
        "sinks",
    ),
    "qwen3_5_text": (
        f"{LLAMA} {DELTA_NET} --linear-num-value-heads 4 --experimental-attention-variant gated_delta_net "
        "--linear-attention-freq 2 --attention-output-gate --apply-layernorm-1p --apply-wd-to-qk-layernorm",
        "in_proj_qkv",
    ),
    "qwen3_next": (
        f"{LLAMA} {EXPERTS} {DELTA_NET} --linear-num-value-heads 4 {MINDSPEED('qwen3_next')} "
        "--full-attention-interval 2 --n-shared-experts 1 --shared-expert-gate --partial-rotary-factor 0.5",
        "shared_expert_gate",
    ),
    "nemotron_h": (
        f"{LLAMA.replace('--swiglu', '--squared-relu')} {EXPERTS} --position-embedding-type none --decoupled-lr 0.1 "
        "--hybrid-layer-pattern 'M*|E-' --mamba-head-dim 8 --mamba-num-groups 2 --mamba-state-dim 8 "
        "--moe-router-score-function sigmoid --moe-shared-expert-intermediate-size 16",
        "A_log",
    ),
    "longcat_flash": (LONGCAT, "self_attn.1.kv_b_proj"),
    "deepseek_v32": (
        f"{LLAMA} {LATENT} --q-lora-rank 8 --enable-dsa-indexer --index-n-heads 2 --index-head-dim 8 --index-topk 4",
        "indexer",
    ),
    "gpt": (
        f"{EXPERTS} --moe-router-load-balancing-type sinkhorn --moe-z-loss-coeff 0.01 --optimizer muon",
        "mlp.gate.bias",
    ),
}


@pytest.mark.parametrize("family", MODELS)
def test_the_later_models_train_from_their_flags(family, tmp_path):
    more, tensor = MODELS[family]
    job = flags(f"{more} --num-layers 2 --train-iters 2 --eval-iters 0 --save {tmp_path}/run launch.device=cpu")
    assert job.model.source == family
    assert_converts(job, tmp_path)
    anygauge.train(job, quiet=True)
    assert any(tensor in name for name in support.saved_tensors(tmp_path / "run/model"))


def test_gemmas_caps_and_windows_are_only_those_that_the_job_names():
    config = spec(flags(MODELS["gemma2"][0])).config
    mixers = [layer[0].config for layer in config.layers]
    assert [(each.window, each.softcap) for each in mixers] == [(4, None), (None, None)] * 2
    assert (config.logit_softcap, mixers[0].scale) == (30, 12**-0.5)


def test_longcat_has_the_layers_and_experts_that_its_flags_count():
    config = spec(flags(f"{LONGCAT} --num-layers 3 --moe-router-topk-scaling-factor 6")).config
    routing = config.layers[0][1].config.routing
    assert (config.depth, config.experts, routing.experts, routing.per_token, routing.scale) == (3, 8, 12, 3, 6)
    for shorter in ("num_layers=2", "num_hidden_layers=4"):
        job = flags(f"{LONGCAT} --num-layers 6 --pipeline-model-parallel-size 2 model.overrides.{shorter}")
        assert (spec(job).config.depth, list(job.parallel.stage_layers)) == (2, [1, 1])


def test_mindspeeds_gelu_tanh_is_gated():
    assert spec(flags("--gelu-tanh")).config.layers[0][1].config.gated


@pytest.mark.parametrize(
    ("kind", "top", "scoring"),
    [("sinkhorn", 1, "sigmoid"), ("sinkhorn", 2, "softmax"), ("pai_megatron_aux_loss", 2, "softmax")],
)
def test_some_kinds_of_balancing_fix_the_routers_weights(kind, top, scoring):
    job = flags(f"{EXPERTS} --moe-router-load-balancing-type {kind} --moe-router-topk {top} --routed-scaling-factor 2")
    family = spec(job).family
    assert (family.scoring_func, family.norm_topk_prob, family.routed_scaling_factor) == (scoring, False, 1)
    assert job.train.sinkhorn_routing == (kind == "sinkhorn")


def test_a_negative_capacity_drops_nothing():
    assert flags(f"{EXPERTS} --moe-expert-capacity-factor -1").train.expert_capacity_factor is None


def test_softmax_topk_has_no_balancing_loss_but_in_a_run_that_began_with_one(tmp_path):
    job = f"{EXPERTS} --moe-router-load-balancing-type softmax_topk --moe-aux-loss-coeff 0.01 --eval-iters 0"
    assert flags(job).train.balance_loss_weight == 0
    assert flags(f"{job} --use-global-aux-loss").train.balance_loss_weight == 0.01
    job += f" --num-layers 1 --save {tmp_path}/run launch.device=cpu"
    anygauge.train(flags(f"{job} --train-iters 1 train.balance_loss_weight=0.01"), quiet=True)
    as_the_first_release_wrote_it(tmp_path / "run")
    anygauge.train(flags(f"{job} --train-iters 2"), quiet=True)
    assert [step for step, _ in support.series(tmp_path / "run", "balance_loss")] == [1, 2]


@pytest.mark.parametrize(("original", "factors"), [(16, [1.0, 1.5, 2, 2, 3, 3]), (8, [2.0, 3, 4, 5, 6, 9])])
def test_longrope_has_mindspeeds_angles_in_examples_of_any_length(original, factors):
    more = "--rope-scaling-type longrope --short-factor 1.0,1.5,2,2,3,3 --long-factor 2.0,3,4,5,6,9"
    job = flags(f"{LLAMA} {more} --rope-scaling-original-max-position-embeddings {original}")
    rotary = spec(job).config.layers[0][0].config.rotary
    expected = 1 / (torch.tensor(factors) * 10000 ** (torch.arange(0, 12, 2) / 12))
    for frequencies in rotary.frequencies()[: 1 if original == 16 else 2]:
        torch.testing.assert_close(frequencies, expected)
    assert rotary.amplitude == pytest.approx((1 + np.log(32 / original) / np.log(original)) ** 0.5)


def test_magistrals_tokenizer_gives_only_the_vocabularys_size():
    job = flags(
        "--tokenizer-type MagistralTokenizer --tokenizer-model tekken.json", BASE.replace("--padded-vocab-size 300", "")
    )
    assert (spec(job).config.vocabulary, job.model.tokenizer) == (131072, None)


def test_muon_and_the_tables_rates_have_megatrons_defaults():
    optimizer = flags("--optimizer muon --decoupled-lr 0.01 --min-lr 1e-4").optimizer
    assert (optimizer.muon_momentum, optimizer.muon_nesterov, optimizer.muon_rms) == (0.9, False, 1.0)
    assert optimizer.lr == 1e-3
    assert [(each.lr, each.min_lr) for each in optimizer.param_groups] == [(0.01, 1e-4)]
    assert flags("--optimizer muon --muon-scale-mode shape_scaling").optimizer.muon_rms is None


@pytest.mark.parametrize(
    ("more", "firsts"),
    [
        ("", [4.0848, 3.9505, 3.7418, 2.8769, 2.8366]),
        ("--muon-coefficient-type aol --muon-num-ns-steps 6", [4.0098, 3.4585, 2.7573, 2.7215, 4.0098, 3.4585]),
        ("--muon-coefficient-type cans --muon-num-ns-steps 7", [8.4703, 4.1828, 3.9619, 3.2866, 2.2737]),
        ("--muon-coefficient-type polar_express --muon-num-ns-steps 2", [8.2051, 4.0664]),
    ],
)
def test_muon_takes_megatrons_coefficients(more, firsts):
    job = flags(f"--optimizer muon --position-embedding-type rope {more}")
    assert [each[0] for each in job.optimizer.muon_coefficients] == firsts and "ANOTHER RUN" not in changes(job)


@pytest.mark.parametrize(
    ("more", "key"),
    [
        ("--swiglu", "optimizer"),
        (LLAMA, "optimizer"),
        ("--muon-tp-mode blockwise --tensor-model-parallel-size 2", "muon_tp_mode"),
    ],
)
def test_muon_on_other_matrices_than_megatrons_is_another_run(more, key):
    job = flags(f"--optimizer muon --position-embedding-type rope {more}")
    assert [each.partition("=")[0] for each in job.origin.changes if "ANOTHER RUN" in each] == [key]


def test_muon_and_the_indexer_take_megatrons_table_and_weight():
    assert flags("--optimizer muon").optimizer.muon_positions and "ANOTHER RUN" not in changes(
        flags("--optimizer muon")
    )
    assert flags(f"{MODELS['deepseek_v32'][0]} --indexer-loss-coeff 0.01").train.indexer_loss_weight == 0.01


@pytest.mark.parametrize("samples", [10, 24, 47, 48, 61])
def test_a_schedule_of_batch_sizes_takes_megatrons_steps(samples):
    base = BASE.replace("--train-iters 20", f"--train-samples {samples} --lr-decay-style constant")
    inputs = inputs_of(flags("--step-batch-size-schedule '0:2 0.192K:4 384:6'", base))
    sizes = []
    while sum(sizes) < samples:
        sizes.append(2 if sum(sizes) < 12 else 4 if sum(sizes) < 24 else 6)
    assert [len(inputs.order.at(step)) for step in range(1, inputs.steps + 1)] == sizes


def test_layers_that_we_lack_do_not_stop_a_model_from_elsewhere(model_folder):
    assert flags(f"--swiglu-limit 7 {MINDSPEED('grok')} --load {model_folder()}").model.source == str(model_folder())


def prepared(prefix, **fields):
    """As preprocess_data.py writes them, in 32 bits."""
    for name, rows in fields.items():
        with write_indexed(prefix.with_name(f"{prefix.name}_packed_{name}_document.idx"), 10**6) as writer:
            for row in rows:
                writer.add(row)
                writer.end_document()
    return prefix


def tuning(model_folder, prefix, more=""):
    line = f"{TUNING} --load {model_folder()} --data-path {prefix} --train-iters 3 --save {prefix}_run {more}"
    return load_job(None, [*shlex.split(line), "launch.device=cpu", "train.log_every=1"], dialect="megatron")


def sequences(job):
    rows = inputs_of(job).datasets.train
    return [[(each.inputs.tolist(), each.targets.tolist()) for each in rows.segments(i)] for i in range(len(rows))]


def test_prepared_rows_give_transformers_loss_for_their_labels(model_folder, tmp_path):
    ids = [[5, 6, 7, 8, 9, 10], [11, 12, 13, 14, 15, 16, 17, 0, 0]]
    labels = [[SKIP, SKIP, 7, 8, 9, 10], [SKIP, 12, 13, 2, SKIP, 16, 17, SKIP, SKIP]]  # EOS where 14 stands
    anygauge.train(tuning(model_folder, prepared(tmp_path / "a", input_ids=ids, labels=labels)), quiet=True)
    model = support.load_reference(model_folder())
    losses = [
        model(torch.tensor([row]), labels=torch.tensor([own])).loss.item() for row, own in zip(ids, labels, strict=True)
    ]
    assert support.series(tmp_path / "a_run")[0][1] == pytest.approx((4 * losses[0] + 5 * losses[1]) / 9, rel=1e-5)


def test_a_step_runs_on_into_the_next_epoch(model_folder, tmp_path):
    order = inputs_of(
        tuning(model_folder, prepared(tmp_path / "a", input_ids=[[5, 6]] * 3, labels=[[SKIP, 6]] * 3))
    ).order
    assert [len(order.at(step)) for step in (1, 2, 3)] == [2, 2, 2]


def test_a_long_row_is_cut_turn_by_turn(model_folder, tmp_path):
    ids = list(range(10, 34))
    labels = [SKIP, SKIP, 12, 13, *[SKIP] * 17, 31, 32, 33]
    (((kept, _),),) = sequences(tuning(model_folder, prepared(tmp_path / "a", input_ids=[ids], labels=[labels])))
    assert kept == [10, 11, 12, 13, 14, 15, 16, 17, 18, 31, 32, 33]  # a short answer stays whole


def test_the_rows_of_a_neat_pack_stay_apart(model_folder, tmp_path):
    fields = {"input_ids": [[5, 6, 7, 8, 9, 0]], "labels": [[SKIP, 6, 7, SKIP, 9, SKIP]]}
    prefix = prepared(tmp_path / "a", **fields, attention_mask=[[1, 1, 1, 2, 2, 0]])
    job = tuning(model_folder, prefix, "--neat-pack --reset-attention-mask")
    assert sequences(job) == [[([5, 6, 7], [6, 7, -1]), ([8, 9], [9, -1]), ([0], [-1])]]
    assert sequences(tuning(model_folder, prefix)) == [[([5, 6, 7, 8, 9, 0], [6, 7, -1, 9, -1, -1])]]


def test_the_rows_of_any_other_pack_end_at_eos(model_folder, tmp_path):
    one_row = prepared(tmp_path / "b", input_ids=[[5, 6]], labels=[[SKIP, 6]])
    eos = inputs_of(tuning(model_folder, one_row)).template.tokenizer.eos_id
    ids, labels = [5, 6, eos, 8, eos, eos, eos], [SKIP, 6, eos, SKIP, eos, SKIP, SKIP]
    prefix = prepared(tmp_path / "a", input_ids=[ids], labels=[labels], attention_mask=[[1] * 7])
    (rows,) = sequences(tuning(model_folder, prefix, "--reset-attention-mask"))
    assert rows == [([5, 6, eos], [6, eos, -1]), ([8, eos], [eos, -1]), ([eos, eos], [-1, -1])]
    prefix = prepared(tmp_path / "c", input_ids=[ids], labels=[[SKIP, *ids[1:-1], SKIP]], attention_mask=[[1] * 7])
    with pytest.raises(InputError, match="EOS does not end a row"):
        sequences(tuning(model_folder, prefix, "--reset-attention-mask"))


def test_prepared_rows_that_are_no_packs_are_packed_and_stay_whole(make_job, tmp_path):
    ids = [[5, 2, 7, 8, 2], [5, 6, 2, 7, 8, 2]]
    labels, masks = [[SKIP] * (len(each) - 2) + each[-2:] for each in ids], [[1] * len(each) for each in ids]
    prefix = prepared(tmp_path / "a", input_ids=ids, labels=labels, attention_mask=masks)
    keys = f"data.train={prefix}_packed_input_ids_document", "data.mode=packs", "data.attend_across_documents=false"
    assert [[inputs for inputs, _ in each] for each in sequences(make_job(*keys))] == [ids[::-1]]


def test_a_run_on_raw_text_that_the_first_release_began_keeps_its_documents(model_folder, tmp_path):
    rows = support.write_rows(tmp_path / "rows.jsonl", [{"text": "red green"}] * 40)
    line = f"{LLAMA} --load {model_folder()} --data-path {rows} --split 100,0,0 --reset-attention-mask --eod-mask-loss"
    line, base = f"{line} --save {tmp_path}/run launch.device=cpu", BASE.replace("--mock-data", "")
    anygauge.train(flags(f"{line} --train-iters 1", base), quiet=True)  # it did not read the handler
    as_the_first_release_wrote_it(tmp_path / "run")
    anygauge.train(flags(f"{line} --train-iters 2 --handler-name GeneralPretrainHandler", base), quiet=True)
    assert [step for step, _ in support.series(tmp_path / "run")] == [1, 2]


def test_a_file_of_rows_is_packed_whole_and_padded(model_folder, tmp_path):
    rows = support.write_rows(tmp_path / "rows.jsonl", [{"instruction": "red", "output": "blue"}] * 1100)
    more = f"--prompt-type qwen --pack --seq-length 2000 --micro-batch-size 1 --moe-aux-loss-coeff 0.1 {EXPERTS}"
    job = tuning(lambda: model_folder("qwen3-moe"), rows, f"{more} --neat-pack --reset-attention-mask")
    packs, pad = sequences(job), inputs_of(job).template.pad_id
    size = len(packs[0][0][0])
    assert [len(each) - 1 for each in packs[:-1]] == [1999 // size] * (len(packs) - 1) and sum(
        map(len, packs)
    ) == 1100 + len(packs)
    for *own, padding in packs:
        assert padding == ([pad] * (2000 - size * len(own)), [-1] * (2000 - size * len(own)))
    assert "ANOTHER RUN" not in changes(job)
    assert {len(inputs) for ((inputs, _),) in sequences(tuning(lambda: model_folder("qwen3-moe"), rows, more))} == {
        2000
    }


@pytest.mark.parametrize("eod", ["", "--append-eod"])
def test_raw_text_has_an_end_token_only_with_append_eod(model_folder, tmp_path, eod):
    rows = support.write_rows(tmp_path / "rows.jsonl", [{"text": "red green"}] * 20)
    line = f"{LLAMA} --load {model_folder()} --handler-name GeneralPretrainHandler --data-path {rows} --split 100,0,0"
    job = flags(f"{line} --reset-attention-mask --eod-mask-loss {eod}", BASE.replace("--mock-data", ""))
    inputs = inputs_of(job)
    (ids, trained), segments = inputs.datasets.train[0], inputs.datasets.train.segments(0)
    assert (inputs.template.tokenizer.eos_id in ids, len(segments) > 1, not trained[1:].all()) == (bool(eod),) * 3
    assert "ANOTHER RUN" not in changes(job)


def test_padded_samples_repeats_the_first_rows_in_each_epoch(model_folder, tmp_path):
    prefix = prepared(tmp_path / "a", input_ids=[[5, 6]] * 3, labels=[[SKIP, 6]] * 3)
    order = inputs_of(tuning(model_folder, prefix, "--padded-samples --no-shuffle")).order
    assert [order.at(step).tolist() for step in (1, 2, 3)] == [[0, 1], [2, 0], [0, 1]]


def test_neat_packs_hold_the_rows_that_they_were_prepared_with(model_folder, tmp_path):
    ids, labels = [[5, 6, 7, 8], [9, 10, 0, 0]], [[SKIP, 6, SKIP, 8], [SKIP, 10, SKIP, SKIP]]
    prefix = prepared(tmp_path / "a", input_ids=ids, labels=labels, attention_mask=[[1, 1, 2, 2], [1, 1, 0, 0]])
    for more, expected in (("", [[5, 7], [9, 0]]), ("--seq-length 3", [[9], [7], [5]])):
        packs = sequences(tuning(model_folder, prefix, f"--neat-pack --reset-attention-mask {more}"))
        assert [[inputs[0] for inputs, _ in each] for each in packs] == expected


def test_prepared_pairs_train_with_dpo_and_lora(model_folder, tmp_path):
    sides = {"chosen_input_ids": [[5, 6, 7, 8]], "chosen_labels": [[SKIP, SKIP, 7, 8]]}
    prefix = prepared(tmp_path / "a", **sides, rejected_input_ids=[[5, 6, 9]], rejected_labels=[[SKIP, SKIP, 9]])
    job = tuning(model_folder, prefix, "--stage dpo --lora-target-modules linear_qkv linear_fc2 --lora-r 2")
    assert sequences(job) == [[([5, 6, 7, 8], [-1, 7, 8, -1]), ([5, 6, 9], [-1, 9, -1])]]
    anygauge.train(job, quiet=True)
    losses = [loss for _, loss in support.series(tmp_path / "a_run")]
    assert losses[0] == pytest.approx(np.log(2), rel=1e-5)
    assert losses[-1] < losses[0]
    config = json.loads((tmp_path / "a_run/model/adapter_config.json").read_text())
    assert (config["r"], config["lora_alpha"]) == (2, 32)
    assert sorted(config["target_modules"]) == ["down_proj", "k_proj", "q_proj", "v_proj"]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"input_ids": [[5, 6]]}, "labels_document.idx is missing"),
        ({"input_ids": [[5, 6]], "labels": [[SKIP, 6, 7]]}, "other lengths"),
        ({"input_ids": [[5, 6], [5, 6]], "labels": [[SKIP, 6]]}, "row 2"),
        ({"input_ids": [[5, 6, 7]], "labels": [[SKIP, 8, 9]]}, "labels are not its tokens"),
        ({"input_ids": [[-5, 6]], "labels": [[SKIP, 6]]}, "negative"),
        ({"input_ids": [[5, 6000]], "labels": [[SKIP, 6000]]}, "token id 6,000"),
        ({"input_ids": [[5, 6]], "labels": [[SKIP, SKIP]]}, "a token to train on"),
        ({"input_ids": [], "labels": []}, "has no rows"),
    ],
)
def test_damaged_prepared_files_are_named(fields, message, model_folder, tmp_path):
    with pytest.raises(InputError, match=message):
        inputs_of(tuning(model_folder, prepared(tmp_path / "a", **fields)))


def test_raw_rows_take_mindspeeds_template_and_columns():
    keys = """--map-keys '{"prompt": "question", "query": "", "response": "answer"}'"""
    base = f"{SIZES} {LLAMA} --padded-vocab-size 300 --train-iters 2 {TUNING}"
    job = flags(
        f"--data-path rows.parquet --handler-name AlpacaStyleInstructionHandler --prompt-type qwen {keys}", base
    )
    assert job.data.columns == {"instruction": "question", "input": None, "output": "answer"}
    assert (job.data.train, job.data.template) == ("rows.parquet", "qwen_mindspeed")
    assert job.train.loss_group_size == 2
