"""torchtitan's Python configs: the named ones, and a user's file, which is read and never run."""

import shlex
from fnmatch import fnmatchcase

import pytest
import support
import torch
from test_gpt import weights_of

import anygauge
from anygauge import InputError, load_job
from anygauge.dialects.torchtitan.named_configs import NAMED
from anygauge.models.spec import ModelSpec
from anygauge.training.reporting.reporter import Reporter
from anygauge.training.run.inputs import gather_inputs

IMPORTS = """\
import os
from dataclasses import replace
from torchtitan.components.data import *
from torchtitan.components.data import ConcatThenSplitPackingConfig, FirstFitPackingConfig, GrainDataLoader
from torchtitan.components.data import IndexedJsonlSource, SingleDatasetConfig
from torchtitan.components.optimizer import OptimizersContainer, ParamGroupConfig, default_adamw
from torchtitan.config import TrainingConfig
from torchtitan.hf_datasets.text_datasets import ChatProcessor, HuggingFaceTextDataLoader, TextProcessor
from torchtitan.models.llama3 import model_registry
from torchtitan.models.llama3.config_registry import llama3_8b, llama3_debugmodel
from torchtitan.trainer import Trainer
"""


def flags(line):
    return load_job(None, shlex.split(line), dialect="torchtitan")


@pytest.fixture
def own(tmp_path, monkeypatch):
    """The job of a function with these lines, which start from `c`."""
    monkeypatch.chdir(tmp_path)

    def job(*lines, more="", top=""):
        body = "".join(f"    {line}\n" for line in ("c = llama3_8b()", *lines, "return c"))
        (tmp_path / "mine.py").write_text(f"{IMPORTS}{top}\ndef job():\n{body}")
        return flags(f"--module mine --config job {more}")

    return job


def test_every_named_config_is_a_model():
    for module, configs in NAMED.items():
        for name in configs:
            job = flags(f"--module {module} --config {name} train.balance_loss_weight=0 model.tokenizer=null")
            assert ModelSpec.find(job.model, None).config.depth >= 4, name


def test_a_named_config_has_its_values_and_takes_flags():
    named = "--module llama3 --config llama3_8b launch.procs=4"
    job = flags(named)
    assert (job.train.batch_size, job.data.seq_len, job.train.steps, job.optimizer.lr) == (4, 8192, 1000, 3e-4)
    assert (job.data.mode, job.data.shuffle) == ("joined", True)
    job = flags(f"{named} --optimizer.param-groups.0.optimizer-kwargs.lr 1e-3 activation-checkpoint:none")
    assert job.optimizer.lr == 1e-3
    # A step keeps its tokens under today's flag, and its rows under the earlier one.
    for flag, rows in (("max-context-length", 4), ("seq_len", 1)):
        job = flags(f"{named} --training.{flag} 2048")
        assert (job.train.batch_size, job.data.pack_factor) == (4, rows)
    assert flags(f"{named} --training.num_tokens_per_train_step 81920").train.batch_size == 10
    pipeline = "--parallelism.pipeline_parallel_degree 2 --parallelism.num_pp_microbatches 6"
    assert flags(f"{named} {pipeline}").train.batch_size == 12


def test_later_routers_are_balanced_by_a_bias():
    job = flags("--module qwen3 --config qwen3_moe_debug model.tokenizer=null")
    routing = ModelSpec.find(job.model, None).config.layers[0][1].config.routing
    assert (routing.has_bias, job.train.balance_loss_weight) == (True, None)
    gpt_oss = "--module gpt_oss --config gpt_oss_20b"
    assert (
        flags("--model.name gpt_oss").model.overrides["expert_bias"] and flags(gpt_oss).model.overrides["expert_bias"]
    )
    assert "expert_bias" not in flags(f"{gpt_oss} train.balance_loss_weight=0.001").model.overrides
    with pytest.raises(InputError, match=r"Set train\.balance_loss_weight"):
        flags(f"{gpt_oss} --checkpoint.enable --checkpoint.initial_load_in_hf")


@pytest.mark.parametrize("family", ["gpt-oss", "qwen3-moe"])
def test_a_bias_that_a_family_lacks_moves_and_stays_with_the_result(make_job, tmp_path, family):
    settings = ["model.init=random", "model.overrides.expert_bias=true", "train.steps=2"]
    result = anygauge.train(make_job(*settings, family=family), quiet=True).output / "model"
    saved = [each for name, each in support.saved_tensors(result).items() if name.endswith("correction_bias")]
    loaded = [block.sublayers[1].router.bias for block in support.load_ours(result).blocks]
    assert saved[0].any() and all(map(torch.equal, saved, loaded))
    with pytest.raises(InputError, match="expert_bias"):
        anygauge.export(result, tmp_path / "model.gguf")


@pytest.mark.parametrize(
    ("family", "style", "deviations"),
    [
        (
            "gpt-oss",
            "gpt_oss",
            {"embed_tokens": 0.02, "1.self_attn.q_proj.w": 0.01, "1.mlp.experts.gate_up_proj": 0.01},
        ),
        ("qwen3-moe", "transformers", {"embed_tokens": 1, "1.self_attn.o_proj": 0.01, "1.mlp.experts.down": 0.02}),
    ],
)
def test_two_of_its_models_draw_their_weights_otherwise(model_folder, family, style, deviations):
    weights = weights_of(
        support.load_ours(model_folder(family), init="random", overrides={"init_style": f"torchtitan_{style}"})
    )
    for part, deviation in (deviations | {"lm_head": 32**-0.5}).items():
        drawn = next(each for name, each in weights.items() if part in name)
        assert drawn.std().item() == pytest.approx(deviation, rel=0.08), part
    assert not any(each.any() for name, each in weights.items() if name.endswith("bias"))


def test_sdpa_attends_over_a_whole_micro_batch(own):
    job = own("c = llama3_debugmodel()", "c.model_spec = model_registry('debugmodel', attn_backend='sdpa')")
    assert (job.data.mode, job.data.attention_span, job.data.reset_positions) == ("joined", 8 * 2048, True)


def test_transformers_models_keep_the_sizes_that_a_flavour_leaves(own, model_folder):
    backend = "torchtitan.experiments.transformers_modeling_backend"
    top = f"from {backend} import model_registry as registry\nfrom {backend}.configs import TransformersBackendConfig"
    made = f"hf_model='{model_folder('qwen3')}', model_spec=registry('debugmodel'), dataloader=c.dataloader"
    job = own(f"c = TransformersBackendConfig({made})", top=top, more="model.tokenizer=null")
    family = ModelSpec.find(job.model, None).family
    assert (family.hidden_size, family.num_key_value_heads, family.head_dim, family.intermediate_size) == (
        256,
        16,
        16,
        56,
    )
    assert (job.model.init, job.data.attention_span, job.data.reset_positions) == ("random", 8 * 2048, True)


def test_converters_give_fp8_and_lora(own):
    top = "from torchtitan.components.lora import LoRAConverter\n"
    top += "from torchtitan.components.quantization import MXFP8LinearConverter"

    def converted(converter):
        return own(f"c.model_spec = model_registry('8B', converters=[{converter}])", top=top)

    assert converted("MXFP8LinearConverter.Config()").train.precision == "fp8"
    lora = converted("LoRAConverter.Config(rank=4, target_modules=['wqkv', 'w2', 'wq'])").lora
    assert (lora.rank, lora.alpha, lora.shared_a) == (4, 16, True)
    assert lora.targets == ["q_proj", "k_proj", "v_proj", "down_proj"]
    for targets, message in ((None, "Name them"), (["wq"], "none of them")):
        with pytest.raises(InputError, match=message):
            converted(f"LoRAConverter.Config(target_modules={targets})")


@pytest.mark.parametrize("count", [1, 2])
def test_one_predicting_layer_is_torchtitans(count):
    job = flags(f"--module deepseek_v3 --config deepseek_v3_debugmodel_mtp --model_spec.num_mtp_layers {count}")
    assert job.model.overrides["mtp_from_stream"] and ("ANOTHER RUN" in str(job.origin.changes)) == (count > 1)


def test_a_users_file_is_worked_out(own):
    helper = "def longer(config, times=2):\n    config.training.steps *= times\n"
    job = own(
        "longer(c, times=3)",
        "c.optimizer = default_adamw(lr=2**-10, weight_decay=0.0)",
        "c.training = replace(c.training, max_context_length=LENGTH // 2)",
        "if LENGTH == 1:",
        "    c.training.steps = 1",
        "c.checkpoint.enable = True",
        "c.metrics.save_tb_folder = os.environ['NOT_NEEDED']",
        top=f"LENGTH = 4 * 1024\n{helper}",
    )
    assert (job.train.steps, job.data.seq_len, job.data.pack_factor, job.checkpoint.every) == (3000, 2048, 4, 500)
    assert (job.optimizer.lr, job.optimizer.weight_decay, job.optimizer.betas) == (2**-10, 0, (0.9, 0.95))


def test_parameter_groups_take_the_same_tensors(own):
    def with_groups(*patterns, start="c = llama3_debugmodel()", **more):
        settings = [{"lr": 1e-4, "weight_decay": 0.0} | more, {"lr": 2e-4}, {}]
        made = (
            f"ParamGroupConfig(pattern={pattern!r}, optimizer_name='AdamW', optimizer_kwargs={each})"
            for pattern, each in zip((*patterns, ".*"), settings, strict=True)
        )
        top = "from torchtitan.models.qwen3.config_registry import qwen3_moe_debug\n"
        lines = start, f"c.optimizer = OptimizersContainer.Config(param_groups=[{', '.join(made)}])"
        return own(*lines, top=top, more="model.tokenizer=null data.train=mock")

    def rates(job, *names):
        gather_inputs(job, Reporter())
        groups = [(each.match, each.lr) for each in job.optimizer.param_groups] + [(["*"], job.optimizer.lr)]
        return [next(lr for match, lr in groups if any(fnmatchcase(name, each) for each in match)) for name in names]

    job, layer = with_groups(r"norm|tok_emb", r"\.attention"), "model.layers.3.{}.weight".format
    names = "model.embed_tokens.weight", layer("input_layernorm"), layer("self_attn.k_proj"), layer("mlp.up_proj")
    assert rates(job, *names) == [1e-4, 1e-4, 2e-4, 1e-3]
    assert [each.weight_decay for each in job.optimizer.param_groups] == [0, None]
    job = with_groups(r"\.router\.", "experts|q_norm", start="c = qwen3_moe_debug()")
    assert rates(job, layer("mlp.gate"), layer("self_attn.q_norm"), layer("self_attn.k_norm")) == [1e-4, 2e-4, 1e-3]
    with pytest.raises(InputError, match="takes only some of"):
        with_groups(r"layers\.0\.", "norm")
    with pytest.raises(InputError, match="only in their rate and weight decay"):
        with_groups("lm_head", "norm", eps=1e-6)


def test_a_flavour_replaces_the_sizes_of_a_model_of_transformers(model_folder):
    line = f"--model.name transformers_modeling_backend --hf_transformers.model {model_folder('qwen3')}"
    spec = ModelSpec.find(flags(f"{line} --model.flavor debugmodel model.tokenizer=null").model, None)
    sizes = spec.family.hidden_size, spec.family.intermediate_size, spec.family.head_dim, spec.config.depth
    assert sizes == (256, 768, 16, 2) and (spec.family.rope_theta, spec.pretrained) == (10_000, False)


def test_a_file_of_the_first_months_means_what_its_toml_did(own):
    sections = "optimizer=OptimizersContainer.Config(lr=1e-4), training=TrainingConfig(local_batch_size=3, seq_len=64)"
    loader = "dataloader=HuggingFaceTextDataLoader.Config(dataset='c4_test')"
    job = own(f"c = Trainer.Config(model_spec=model_registry('8B'), {sections}, {loader})")
    assert job == flags("--model.flavor 8B --optimizer.lr 1e-4 --training.local_batch_size 3 --training.seq_len 64")


def test_a_checkouts_own_file_wins_over_the_named_config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "torchtitan/models/llama3").mkdir(parents=True)
    text = "from torchtitan.trainer import Trainer\nfrom . import model_registry\n"
    (folder / "config_registry.py").write_text(
        f"{text}def llama3_8b():\n    return Trainer.Config(model_spec=model_registry('70B'))"
    )
    assert flags("--module llama3 --config llama3_8b").model.source == "llama3_70b"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("open('ran', 'w')", "line 15: a config is read and never run"),
        ("c.training.steps = open('ran', 'w').write('')", "training.steps is not known"),
        ("c.training.steps = int(os.environ['STEPS'])", "Give it as --training.steps"),
        ("c.model_spec.model.dim = 64", "model_spec.model"),
        ("c.training.stepz = 3", "Unknown key training.stepz"),
        ("c.loss = os.MyLoss.Config()", "this loss"),
        ("c.override.imports.append('mine.attention')", "no code is imported"),
        ("c.training.num_tokens_per_train_step = 100", "a multiple"),
        ("c.training.steps = 9**9**9", "Can't work out"),
        ("c.training.steps = 1 // 0", "Can't work out"),
        ("c = job()", "Can't work out"),
        ("c = 3", "Only those of torchtitan's Trainer"),
        ("def (", "as Python"),
    ],
)
def test_what_only_running_would_tell_is_refused(line, message, own, tmp_path):
    with pytest.raises(InputError, match=message):
        own(line)
    assert not (tmp_path / "ran").exists()


NPU = """\
from torchtitan.protocols.model_converter import ModelConvertersContainer
from torchtitan_npu.config.configs import OptimizerConfig, TrainerConfig, TrainingConfig
from torchtitan_npu.converters import get_model_converter_config
from . import model_registry

def job():
    return TrainerConfig(
        model_spec=model_registry("671B_debug_16die"),
        model_converters=ModelConvertersContainer.Config(converters=[get_model_converter_config("npu_gmm")]),
        optimizer=OptimizerConfig(lr=2e-4, swap_optimizer=True),
        training=TrainingConfig(global_batch_size=16, seq_len=8192, num_mtp_modules=1),
    )
"""


def test_torchtitan_npus_configs_have_their_own_flavours(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "torchtitan_npu/models/deepseek_v3").mkdir(parents=True)
    (folder / "config_registry.py").write_text(NPU)
    job = flags(line := "--module torchtitan_npu.models.deepseek_v3 --config job")
    family = ModelSpec.find(job.model.model_copy(update={"tokenizer": None}), None).family
    assert (family.num_hidden_layers, family.n_routed_experts, family.rope_scaling.factor) == (4, 8, 40)
    assert (job.optimizer.lr, job.train.batch_size, job.train.mtp_weight) == (2e-4, 16, 0.3)
    assert job.parallel.offload_optimizer and job.data.attend_across_documents
    (folder / "config_registry.py").write_text(NPU.replace("npu_gmm", "npu_quant"))
    with pytest.raises(InputError, match="npu_quant: of the converters"):
        flags(line)


def test_a_flag_stands_in_for_what_is_not_known(own):
    assert own("c.training.steps = int(os.environ['STEPS'])", more="--training.steps 7").train.steps == 7


def test_a_value_that_doubles_again_and_again_is_given_up(own):
    with pytest.raises(InputError, match="too many steps"):
        own("x = [1]", *["x = [x, x]"] * 60, "c.compile.components = x")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--module llama3", "go together"),
        ("--module flux --config flux_dev", "none of torchtitan's that is supported"),
        ("--module llama3 --config llama3_8B", "Did you mean llama3_8b"),
    ],
)
def test_a_wrong_name_is_told(line, message):
    with pytest.raises(InputError, match=message):
        flags(line)


def test_a_config_that_picks_fields_of_its_rows_trains(own, model_folder, tmp_path):
    support.write_rows(tmp_path / "rows.jsonl", [{"q": word, "a": f"{word} stone"} for word in support.WORDS])
    turns = "[{'role': 'user', 'content': row['q']}, {'role': 'assistant', 'content': row['a']}]"
    source = "source=IndexedJsonlSource.Config(patterns=('rows.jsonl',))"
    job = own(
        f"rows = SingleDatasetConfig({source}, processor=ChatProcessor.Config(messages_fn=chat))",
        "c.dataloader = GrainDataLoader.Config(dataset=FirstFitPackingConfig(dataset=rows))",
        "c.training = TrainingConfig(num_tokens_per_microbatch_per_dp_rank=128, max_context_length=64, steps=3)",
        top=f"def chat(row):\n    return {turns}\n",
        more=f"--hf_assets_path {model_folder()} model.source={model_folder()} launch.device=cpu",
    )
    assert (job.data.mode, job.data.columns) == ("packs", {"instruction": "q", "output": "a"})
    assert anygauge.train(job, quiet=True).steps == 3
