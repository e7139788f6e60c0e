"""Each key that transformers reads from a family's config.json is changed in turn, and must be obeyed or refused."""

import copy
import dataclasses
import inspect
import json
import re
import sys

import pytest
import support
import torch
import transformers
from later_families import LATER_FAMILIES, MULTIMODAL
from safetensors.torch import save_file
from support import LLAMA3_ROPE, YARN, load_ours, our_logits, reference_logits, thorough
from transformers import AutoConfig, AutoModelForCausalLM, masking_utils, modeling_rope_utils

import anygauge
from anygauge import InputError
from anygauge.models.families import FAMILIES
from anygauge.models.families.config_file import read_config
from anygauge.models.families.equivalents import written_as

EXAMPLES = support.random_examples([19])
SIZES = {"vocab_size": 24, "hidden_size": 16, "num_hidden_layers": 2}
HEADS = SIZES | {"intermediate_size": 12, "num_attention_heads": 2, "max_position_embeddings": 64}
GROUPED = HEADS | {"num_key_value_heads": 1, "head_dim": 8, "rope_scaling": YARN | {"factor": 2.0}}
WINDOW = {"use_sliding_window": True, "sliding_window": 4}
MIXTURE = {"moe_intermediate_size": 4, "num_experts_per_tok": 2}
DEEPSEEK = HEADS | support.LATENT | MIXTURE | {"num_key_value_heads": 2, "rope_scaling": YARN | {"mscale_all_dim": 1.3}}
DEEPSEEK |= {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1}
BASES = {
    "llama": GROUPED,
    "mistral": GROUPED | {"sliding_window": 4},
    "qwen2": GROUPED | WINDOW | {"max_window_layers": 1},
    "qwen3": GROUPED | WINDOW | {"max_window_layers": 1},
    "qwen3_moe": GROUPED | WINDOW | MIXTURE | {"num_experts": 4},
    "deepseek_v3": DEEPSEEK,
    "deepseek_v32": DEEPSEEK | support.INDEXER,
    "mamba2": SIZES | {"num_heads": 4, "head_dim": 8, "state_size": 4, "n_groups": 2, "chunk_size": 8},
}
_TEXT_MODELS = reversed([each for each in LATER_FAMILIES.values() if each[0] not in MULTIMODAL])
LATER = {model_type: support.SHAPE | {"vocab_size": 24} | keys for model_type, keys in _TEXT_MODELS}
ROTATED = {"position_embedding_type": "rope"}
LLAMA_LIKE = ROTATED | {"norm_type": "rms_norm", "hidden_act": "silu", "attention_bias": False, "mlp_bias": False}
# The options with which the `gpt` family is saved as each of these.
GPTS = {
    "gpt2": {},
    "starcoder2": ROTATED,
    "llama": LLAMA_LIKE,
    "qwen2": LLAMA_LIKE | {"qkv_bias": True},
    "qwen3": LLAMA_LIKE | {"qk_norm": True},
}

# A switch is flipped and a number is doubled. Any other key needs values here, or the test fails.
VALUES = {
    "hidden_act": ["gelu", "swish"],
    "activation_function": ["relu2", "gelu_new"],
    "layer_types": [["sliding_attention", "full_attention"], ["attention", "attention"]],
    "mlp_layer_types": [["sparse", "dense"]],
    "mlp_only_layers": [[0]],
    "indexer_types": [["full", "full", "shared", "shared"]],
    "index_topk_pattern": ["FSSS", None],
    "index_topk_freq": [2],
    "index_skip_topk_offset": [1],
    "sliding_window": [7, None],
    "q_lora_rank": [8, None],
    "head_dim": [4],
    "num_key_value_heads": [2, None],
    "n_inner": [8],
    "num_experts": [16],
    "num_local_experts": [16],
    "time_step_limit": [[0.4, 0.9], [0.4, {"__float__": "Infinity"}]],
    "time_step_rank": [3],
    "rope_parameters": [{"rope_type": "default", "rope_theta": 10000.0}],
    "rope_scaling": [None, {"type": "linear", "factor": 3.0}],
    "rope_theta": [50.0],
    "partial_rotary_factor": [0.5],
    "original_max_position_embeddings": [16],
    "attention_chunk_size": [4],
    "is_causal": [False, None],
    "per_layer_config": [{"1": {"rms_norm_eps": 0.5}}],
    "rms_norm_eps": [0.5],
    "norm_epsilon": [0.5],
    "layer_norm_epsilon": [0.5],
    "pad_token_id": [5],
    "hidden_activation": ["gelu", "relu"],
    "mlp_hidden_act": ["gelu"],
    "mamba_hidden_act": ["gelu"],
    "final_logit_softcapping": [1.0, None],
    "attn_logit_softcapping": [1.0, None],
    "use_bidirectional_attention": [True, "all", "vision"],
    "sliding_window_pattern": [1],
    "rope_local_base_freq": [50.0],
    "global_head_dim": [32],
    "num_global_key_value_heads": [1],
    "num_kv_shared_layers": [1],
    "top_k_experts": [1],
    "moe_intermediate_size": [8],
    "moe_latent_size": [8],
    "full_attention_interval": [1],
    "no_rope_layers": [[0, 1]],
    "position_embedding_type": ["rope", "nope"],
    "mamba_d_head": [4],
    "mamba_dt_limit": [[0.4, 0.9]],
    "mamba_ssm_cache_dtype": ["bfloat16"],
    "layers_block_type": [["attention", "mamba"]],
    "hybrid_override_pattern": ["*M"],
    "mtp_layers_block_type": [["moe"]],
    "mtp_hybrid_override_pattern": ["*"],
    "mamba_conv_bias": [False],
    "router_bias": [True],
    **{key: [1, 2] for key in ("mamba_n_groups", "mamba_d_conv", "mamba_expand", "mamba_chunk_size")},
    **{key: [0.01] for key in ("mamba_dt_min", "mamba_dt_max", "mamba_dt_init_floor")},
}
# Names, labels, and how or in which type the same numbers are computed and returned.
NOT_OF_THE_MODEL = {
    *("architectures", "transformers_version", "name_or_path", "id2label", "label2id", "num_labels", "problem_type"),
    *("dtype", "torch_dtype", "attn_implementation", "experts_implementation", "return_dict", "output_attentions"),
    *("bos_token_id", "eos_token_id", "classifier_dropout", "hidden_dropout"),
}
_READS = re.compile(r"""(?:(?:get|has)attr\((?:self\.)?config, |kwargs\.(?:get|pop)\()["']([a-z]\w+)""")


def keys_of(model_type):
    """The fields and other spellings of its config class, and what is read by name where that config is used."""
    kind = transformers.CONFIG_MAPPING[model_type]
    model = sys.modules[transformers.MODEL_FOR_CAUSAL_LM_MAPPING[kind].__module__]
    found = {each.name for each in dataclasses.fields(kind)} | {*kind.attribute_map, *kind.attribute_map.values()}
    readers = [kind, transformers.PreTrainedConfig.__post_init__]
    if hasattr(kind, "rope_parameters"):
        readers.append(modeling_rope_utils.RotaryEmbeddingConfigMixin.convert_rope_params_to_dict)
        found.add("original_max_position_embeddings")
    for reader in readers:
        found.update(_READS.findall(inspect.getsource(reader)))
    for user in (model, masking_utils):
        found.update(re.findall(r'(?:get|has)attr\((?:self\.)?config, "([a-z]\w+)', inspect.getsource(user)))
    # The `summary_` keys are those of GPT-2's classifier.
    return sorted(key for key in (found | {"layer_types"}) - NOT_OF_THE_MODEL if not key.startswith("summary_"))


def other_values(key, config):
    if key in VALUES:
        return VALUES[key]
    now = vars(config)[key] if key in vars(config) else getattr(config, key, None)
    assert isinstance(now, int | float), f"{key} is new in transformers. Give it some VALUES."
    return [not now if isinstance(now, bool) else 2 * now or (0.5 if isinstance(now, float) else 1)]


def in_transformers(folder):
    """Its logits, or None if it can't run that config."""
    try:
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), **support.PLAIN).eval()
        generator = torch.Generator().manual_seed(0)
        tensors = {name: each for name, each in model.state_dict().items() if each.is_floating_point()}
        for name, tensor in tensors.items():
            tensor.normal_(1.0 if "norm" in name or "ln_" in name else 0.0, 0.3, generator=generator)
        logits = reference_logits(model, EXAMPLES)
    except Exception:  # its checks raise many types
        return None
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    return logits


def compare(folder, config, named):
    """Returns the logits that both give, "refused", or None if transformers has none to compare with."""
    (folder / "config.json").write_text(json.dumps(config))
    try:
        read_config(copy.deepcopy(config), {}, "it")
    except InputError as refusal:
        if any(key in str(refusal) for key in named):
            return "refused"
        assert in_transformers(folder) is None, f"{named} is not named in: {refusal}"
        return None
    if (theirs := in_transformers(folder)) is not None:
        ours = our_logits(load_ours(folder).eval(), EXAMPLES)
        support.assert_near(ours, theirs, what=str({key: config.get(key) for key in named}))
    return theirs


def keys_with_an_effect(folder, base):
    usual, config = compare(folder, base, []), AutoConfig.from_pretrained(folder)
    equivalent, effective = written_as(base), set()
    ours = {theirs: key for key, theirs in equivalent.keys.items()} if equivalent else {}
    for key in keys_of(base["model_type"]):
        for value in other_values(key, config):
            found = compare(folder, base | {key: value}, [key, ours.get(key, key)])
            if isinstance(found, str) or (found is not None and not torch.equal(found, usual)):
                effective.add(key)
    return effective


def test_every_family_that_transformers_has_is_tried():
    assert {each for each in FAMILIES if each in transformers.CONFIG_MAPPING} == {*BASES, *LATER, *MULTIMODAL}


@pytest.mark.parametrize("model_type", BASES)
def test_each_key_is_obeyed_or_refused_by_name(tmp_path, model_type):
    base = BASES[model_type] | {"model_type": model_type}
    effective = keys_with_an_effect(tmp_path, base)
    assert {"vocab_size", "hidden_act", "tie_word_embeddings", "per_layer_config"} <= effective
    assert model_type == "mamba2" or {"rope_theta", "original_max_position_embeddings", "is_causal"} <= effective


@pytest.mark.parametrize("model_type", map(thorough, LATER))
def test_so_is_each_key_of_a_later_family(tmp_path, model_type):
    effective = keys_with_an_effect(tmp_path, LATER[model_type] | {"model_type": model_type})
    assert {"vocab_size", "hidden_size", "tie_word_embeddings", "is_causal"} <= effective


@pytest.mark.parametrize("model_type", ["gpt2", *map(thorough, list(GPTS)[1:])])
def test_so_is_each_key_of_a_gpt_that_was_saved_as_another_architecture(tmp_path, model_type):
    config, family = read_config(HEADS | GPTS[model_type] | {"model_type": "gpt"}, {}, "it")
    saved = family.exported_config(config, family.architecture())
    assert saved["model_type"] == model_type
    assert {"vocab_size", "is_causal"} <= keys_with_an_effect(tmp_path, saved)


ROPE_VALUES = {
    "rope_type": ["default", "linear", "dynamic"],
    "type": ["linear"],
    "rope_theta": [50.0],
    "partial_rotary_factor": [0.5],
    "factor": [2.0, 0.5, None],
    "original_max_position_embeddings": [16],
    "attention_factor": [0.7],
    "beta_fast": [2.0, 0],
    "beta_slow": [0.1, 0],
    "mscale": [0.6],
    "mscale_all_dim": [0.8],
    "truncate": [False, None],
    "low_freq_factor": [0.3],
    "high_freq_factor": [2.0],
    "short_factor": [[2.0] * 4],
    "long_factor": [[2.0] * 4],
    "mrope_section": [[2, 1, 1]],
}


@pytest.mark.parametrize("spelling", ["rope_parameters", thorough("rope_scaling")])
@pytest.mark.parametrize(
    ("model_type", "scaling"),
    [("llama", LLAMA3_ROPE), ("qwen2", YARN), ("deepseek_v3", YARN | {"mscale": 0.7, "mscale_all_dim": 1.3})],
)
def test_each_key_within_the_rope_settings_is_obeyed_or_refused(tmp_path, model_type, scaling, spelling):
    read = re.findall(r'rope_parameters\w*(?:\.get\(|\[)"(\w+)"', inspect.getsource(modeling_rope_utils))
    assert {*modeling_rope_utils.RopeParameters.__annotations__, *read} - {"full_attention"} <= ROPE_VALUES.keys()
    base = BASES[model_type] | {"model_type": model_type, "rope_scaling": None}
    scaling = scaling | {"original_max_position_embeddings": 32}
    for key, values in ROPE_VALUES.items():
        found = [compare(tmp_path, base | {spelling: scaling | {key: value}}, [key]) for value in values]
        assert found[0] is not None, key


@pytest.mark.parametrize(
    "keys",
    [
        {"rope_parameters": {"rope_type": "default", "rope_theta": 10000.0}, "rope_scaling": YARN},
        {"rope_parameters": {"rope_theta": 50.0}, "rope_scaling": YARN, "rope_theta": 20.0},
        {"rope_parameters": {"rope_theta": 50.0}, "rope_scaling": YARN | {"rope_theta": 30.0}, "rope_theta": 20.0},
        {"rope_parameters": YARN | {"rope_theta": 50.0}, "rope_scaling": {}, "rope_theta": 20.0},
        {"rope_parameters": YARN, "rope_scaling": None, "rope_theta": 20.0},
    ],
)
def test_where_spellings_disagree_the_one_that_transformers_takes_wins(tmp_path, keys):
    assert torch.is_tensor(compare(tmp_path, GROUPED | {"model_type": "llama"} | keys, []))


@pytest.mark.parametrize(
    ("keys", "named", "remedy"),
    [
        ({"rope_parameters": {"rope_theta": 50.0}}, "rope_scaling replaces its rope_parameters", {"rope_theta": 50.0}),
        (
            {"rope_scaling": None, "rope_parameters": {"full_attention": YARN}},
            "rope_parameters",
            {"rope_scaling": None},
        ),
        ({"transformers_weights": "other.safetensors"}, "transformers_weights", {"transformers_weights": None}),
        ({"configuration_files": ["config.4.0.0.json"]}, "configuration_files", {"configuration_files": None}),
    ],
)
def test_a_refusal_has_a_remedy_that_works(keys, named, remedy):
    config = GROUPED | {"model_type": "qwen2"} | keys
    with pytest.raises(InputError, match=f"{named}.*model.overrides.{next(iter(remedy))}"):
        read_config(config, {}, "it")
    assert read_config(config, remedy, "it")[1].rope_theta == remedy.get("rope_theta", 10000.0)


NEWER_YARN = {"rope_parameters": YARN | {"rope_theta": 50.0}, "rope_scaling": None}
FULL_LLAMA3 = LLAMA3_ROPE | {"original_max_position_embeddings": 64}


@pytest.mark.parametrize(
    ("model_type", "keys", "written"),
    [
        *((each, NEWER_YARN, {"rope_theta": 50.0, "rope_scaling": YARN}) for each in BASES if each != "mamba2"),
        ("llama", {"rope_scaling": {"type": "llama3", "factor": 8}}, {"rope_scaling": FULL_LLAMA3}),
        (
            "llama",
            {"original_max_position_embeddings": 128, "rope_scaling": YARN | {"factor": 4}},
            {"rope_scaling": YARN},
        ),
        ("deepseek_v3", {"rope_scaling": {"type": "default"}}, {"rope_scaling": None}),
        ("deepseek_v3", {"num_local_experts": 16}, {"n_routed_experts": 16, "num_local_experts": "absent"}),
        ("qwen3_moe", {"num_local_experts": 16}, {"num_experts": 16, "num_local_experts": "absent"}),
        ("mistral", {"layer_types": ["full_attention"] * 2, "head_dim": None}, {"head_dim": 8}),
        ("mamba2", {"time_step_limit": [0.0, {"__float__": "Infinity"}]}, {"time_step_limit": "absent"}),
    ],
)
def test_a_saved_config_has_the_spellings_that_transformers_4_reads_too(model_type, keys, written):
    config, family = read_config(BASES[model_type] | {"model_type": model_type} | keys, {}, "it")
    saved = family.exported_config(config, family.architecture())
    assert {key: saved.get(key, "absent") for key in written} == written and "rope_parameters" not in saved


def test_a_model_on_transformers_code_keeps_the_older_rope_keys_of_its_source(tmp_path):
    older = {"rope_theta": 50.0, "rope_scaling": {"rope_type": "linear", "factor": 2.0}}
    AutoModelForCausalLM.from_config(AutoConfig.for_model("phi", **HEADS)).save_pretrained(source := tmp_path / "phi")
    (source / "config.json").write_text(json.dumps(HEADS | older | {"model_type": "phi", "initializer_range": 0.3}))
    anygauge.export(source, tmp_path / "saved", dtype="fp32")
    assert older.items() <= json.loads((tmp_path / "saved/config.json").read_text()).items()
    assert torch.equal(*(reference_logits(support.load_reference(tmp_path / x), EXAMPLES) for x in ("saved", "phi")))


def test_kimi_k2_is_read_and_written_as_deepseek_v3(tmp_path):
    expected = compare(tmp_path, DEEPSEEK | {"model_type": "deepseek_v3"}, [])
    (tmp_path / "config.json").write_text(json.dumps(kimi := DEEPSEEK | {"model_type": "kimi_k2"}))
    support.assert_near(our_logits(load_ours(tmp_path), EXAMPLES), expected)
    config, family = read_config(kimi, {}, "it")
    assert family.exported_config(config, family.architecture())["model_type"] == "deepseek_v3"
