"""Each family's GGUF file, run by the real llama.cpp."""

import json

import gguf
import pytest
import support
from gguf_support import assert_same_logits, copy_of, edit_json, exported, fields
from later_families import FULL, LINEAR, SLIDING, YARN
from llama_server import needs_llama_cpp, served
from safetensors.torch import load_file, save_file
from support import thorough
from test_gpt import ROPE, gpt, saved, weights_of
from test_later_families import save_adapter

import anygauge
from anygauge.job.errors import InputError
from anygauge.kernels import activations
from anygauge.serving.gguf import tensors

pytestmark = pytest.mark.usefixtures("fp32_cpu")

# The tiny shapes use features that llama.cpp lacks. These keys take them away, and leave all that it has.
DELTA = {"linear_value_head_dim": 8}
NEMOTRON_MOE = {"mlp_bias": False, "n_group": 4, "topk_group": 2}
RUNNABLE = {
    "gpt-oss": {"swiglu_limit": 7.0, "rope_parameters": YARN},
    "qwen3.5": DELTA,
    "qwen3.5-moe": DELTA,
    "qwen3.5-vision": DELTA,
    "qwen3.5-moe-vision": DELTA,
    "qwen3-next": DELTA | {"mlp_only_layers": [], "norm_topk_prob": True},
    "nemotron-h": {"hybrid_override_pattern": "M*-M", "mlp_bias": True},
    "nemotron-latent": NEMOTRON_MOE,
    "granite4": {"mamba_d_state": 16},
    "granite4-dense": {"mamba_d_state": 16},
    "mamba2": {"state_size": 16},
    "mamba2-groups": {"state_size": 16, "use_bias": False, "time_step_limit": [0.0, float("inf")]},
    "phi3": {"sliding_window": 24},
    "olmo2": {"attention_bias": False},
    "smollm3": {"num_hidden_layers": 5, "no_rope_layer_interval": 4, "sliding_window": 24},
    "mixtral": {"sliding_window": 24},
    "glm": {"head_dim": 8},
}
QUICK = ("llama-biases", "llama3", "baichuan", "qwen3-yarn", "qwen3-moe", "deepseek-v3", "gemma3", "gemma4-small")
QUICK += ("gpt-oss", "qwen3.5-moe", "nemotron-latent", "granite4")
OWN_TESTS = ("phi4-mini",)
REFUSED = ("qwen3-moe-mixed", "deepseek-v32", "glm5", "longcat")
PROPORTIONAL = {"rope_type": "proportional", "partial_rotary_factor": 0.5, "factor": 2.0, "rope_theta": 100.0}
VARIANTS = [
    ("mistral", {"sliding_window": 24}),
    ("qwen2", {"sliding_window": 24}),
    ("qwen3", {"rope_parameters": YARN | {"attention_factor": 1.4, "rope_theta": 1e4}}),
    ("gemma3", {"layer_types": [FULL, FULL], "tie_word_embeddings": False, "final_logit_softcapping": 2.0}),
    (
        "gemma4-unified",
        {
            "final_logit_softcapping": None,
            "rope_parameters": {FULL: PROPORTIONAL, SLIDING: {"rope_type": "default", "rope_theta": 50.0}},
        },
    ),
    ("gpt-oss", {"tie_word_embeddings": True, "num_hidden_layers": 3, "layer_types": [SLIDING, SLIDING, FULL]}),
    ("gemma2", {"rope_scaling": YARN}),
    ("gemma4-unified", {"rope_parameters": support.FAMILIES["gemma3"][1]["rope_parameters"]}),
    ("granite", {"rope_scaling": support.LLAMA3_ROPE | {"original_max_position_embeddings": 32}}),
    ("olmo2", {"tie_word_embeddings": True}),
    ("qwen3.5", {"num_hidden_layers": 5, "layer_types": None, "partial_rotary_factor": 1.0}),
    ("nemotron-h", {"hybrid_override_pattern": "*EME", "norm_topk_prob": False, "mlp_bias": False}),
    ("granite4", {"layer_types": [FULL, FULL]}),
    ("granite4-dense", {"layer_types": [FULL, FULL]}),
    (
        "ministral3",
        {"rope_parameters": YARN | {"beta_fast": 4, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.0}},
    ),
    ("deepseek-v3", {"rope_scaling": YARN, "rms_norm_eps": 1e-2, "rope_interleave": False, "first_k_dense_replace": 0}),
    ("glm4-moe", {"use_qk_norm": False, "n_shared_experts": 2}),
]


@pytest.fixture
def tiny(tmp_path, monkeypatch):
    """Saves a family's tiny model, with keys of its text model changed."""

    def save(family, **changes):
        (model_type, keys), changes = support.FAMILIES[family], RUNNABLE.get(family, {}) | changes
        changes = {"text_config": keys["text_config"] | changes} if "text_config" in keys else changes
        monkeypatch.setitem(support.FAMILIES, family, (model_type, keys | changes))
        (tmp_path / "base").mkdir()
        return support.save_model(family, tmp_path / "base")

    return save


@pytest.fixture(autouse=True)
def gelu_as_a_table(monkeypatch):
    """On a CPU, llama.cpp looks GELU up in a table of fp16 values."""
    gelu = activations._FUNCTIONS["gelu_pytorch_tanh"]
    table = gelu._replace(value=lambda x, out: out.copy_(gelu.value(x.half().float(), out=out).half()))
    monkeypatch.setitem(activations._FUNCTIONS, "gelu_pytorch_tanh", table)


def texts(family):
    """Now and then the last bit of an input chooses the table's next entry. A fault shows in all."""
    return 4 if family.startswith("gemma") else 1


@needs_llama_cpp
@pytest.mark.parametrize(
    ("family", "changes"),
    [(each, {}) for each in QUICK]
    + [thorough(each, {}) for each in support.FAMILIES if each not in (*QUICK, *OWN_TESTS, *REFUSED)]
    + [thorough(*each) for each in VARIANTS],
)
def test_llama_cpp_gives_the_logits_of_each_family(tiny, tmp_path, family, changes):
    source = tiny(family, **changes)
    with served(exported(source, tmp_path, dtype="f32")) as server:
        assert_same_logits(server, source, 1e-4, texts=texts(family))


@needs_llama_cpp
@pytest.mark.parametrize(
    "family", ["gpt-oss", *map(thorough, ("gemma4-moe", "qwen3.5-moe-vision", "qwen3-next", "granite4", "deepseek-v3"))]
)
def test_an_adapter_is_merged_into_experts_and_rearranged_matrices(tiny, tmp_path, family, monkeypatch):
    monkeypatch.setattr(tensors, "_VALUES_AT_ONCE", 200)
    base, adapter = tiny(family), tmp_path / "adapter"
    save_adapter(base, adapter)
    with served(exported(adapter, tmp_path, dtype="f32")) as server:
        assert_same_logits(server, adapter, 1e-4, texts=texts(family))
        with pytest.raises(AssertionError):
            assert_same_logits(server, base, 1e-2)


@needs_llama_cpp
@pytest.mark.thorough
@pytest.mark.parametrize(("family", "depth"), [("gemma2", 46), ("gemma3", 62)])
def test_a_gemma_with_the_depth_of_the_27b_keeps_its_own_scale(tiny, tmp_path, family, depth):
    """Its MLPs add nothing, since so many layers would magnify each step in GELU's table."""
    source = tiny(family, num_hidden_layers=depth, layer_types=None)
    weights = load_file(source / "model.safetensors")
    save_file({name: each * ("down_proj" not in name) for name, each in weights.items()}, source / "model.safetensors")
    with served(exported(source, tmp_path, dtype="f32")) as server:
        assert_same_logits(server, source, 1e-4)


@needs_llama_cpp
@pytest.mark.parametrize(("kind", "options"), [("gpt2", {}), thorough("starcoder2", ROPE)])
def test_a_gpt_runs_as_the_model_that_it_equals(tmp_path, kind, options):
    options = options | {"hidden_act": "gelu_pytorch_tanh"}
    source = tmp_path / "model"
    saved(options, weights_of(gpt(options)), source)
    file = exported(support.save_tokenizer(source), tmp_path, dtype="f32")
    assert fields(file)["general.architecture"] == kind
    with served(file) as server:
        assert_same_logits(server, source, 1e-4)


@needs_llama_cpp
def test_longrope_has_its_short_factors_until_the_context_is_raised_as_told(tiny, tmp_path):
    source, file = tiny("phi4-mini", original_max_position_embeddings=256), tmp_path / "model.gguf"
    told = " ".join(support.command("export", source, file, "--dtype", "fp32").output.split())
    with served(file, context=0) as server:
        assert_same_logits(server, source, 1e-4)
    raised = "--override-kv phi3.context_length=int:512"
    assert raised in told
    with served(file, *raised.split(), context=0) as server:
        assert_same_logits(server, source, 1e-4, tokens=300)


@needs_llama_cpp
@pytest.mark.thorough
def test_kimi_k2_gives_our_logits_with_the_flags_that_the_export_names(tiny, tmp_path):
    betas = {"beta_fast": 1.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0}
    source = tiny("deepseek-v3", rope_scaling=YARN | betas, n_group=1, topk_group=1, rms_norm_eps=1e-5)
    edit_json(source / "config.json", model_type="kimi_k2")
    file, flags = tmp_path / "model.gguf", "--yarn-beta-fast 1 --yarn-beta-slow 1"
    assert flags in " ".join(support.command("export", source, file, "--dtype", "fp32").output.split())
    with served(file, *flags.split()) as server:
        assert_same_logits(server, source, 1e-4)


def test_gpt_oss_is_written_as_if_yarn_were_truncated_and_says_so(tiny, tmp_path):
    source = tiny("gpt-oss")
    truncated, config = exported(source, tmp_path), json.loads((source / "config.json").read_text())
    edit_json(source / "config.json", rope_parameters=config["rope_parameters"] | {"truncate": False})
    assert "`truncate`" in support.command("export", source, tmp_path / "model.gguf").output
    assert (tmp_path / "model.gguf").read_bytes() == truncated.read_bytes()


def test_a_multimodal_model_gives_its_text_model_and_says_so(model_folder, tmp_path):
    result = support.command("export", model_folder("gemma3-vision"), tmp_path / "model.gguf")
    assert "no vision or audio tower" in " ".join(result.output.split())
    names = {each.name.partition(".")[0] for each in gguf.GGUFReader(tmp_path / "model.gguf").tensors}
    assert names == {"token_embd", "blk", "output_norm"}


def test_a_sliding_window_becomes_the_context_length(model_folder, tmp_path):
    result = support.command("export", model_folder("mistral"), tmp_path / "model.gguf")
    assert fields(tmp_path / "model.gguf")["llama.context_length"] == 5 and "no sliding window" in result.output


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("deepseek-v32", {}, "a deepseek_v32 model as GGUF"),
        ("longcat", {}, "a longcat_flash model as GGUF"),
        ("qwen3-moe-mixed", {}, "dense layers"),
        ("qwen3-moe", {"norm_topk_prob": False}, "norm_topk_prob off"),
        ("llama", {"rope_parameters": YARN | {"beta_fast": 8}}, "its own beta_fast for YaRN"),
        ("llama", {"rope_parameters": PROPORTIONAL}, "proportional RoPE scaling"),
        ("qwen2", {"head_dim": 16}, "a head_dim of its own"),
        ("gemma2", {"attn_logit_softcapping": None}, "no attn_logit_softcapping"),
        ("gemma2", {"tie_word_embeddings": False}, "a head that is not tied"),
        ("gemma2", {"layer_types": [FULL, SLIDING]}, "layer_types that don't repeat"),
        ("gemma2", {"layer_types": [FULL, FULL]}, "no sliding layers"),
        ("gemma3", {"layer_types": [SLIDING, SLIDING]}, "only sliding layers"),
        ("gemma3", {"hidden_activation": "gelu"}, "an activation other than gelu_pytorch_tanh"),
        ("gemma4-small", {"num_kv_shared_layers": 1}, "num_kv_shared_layers"),
        ("gpt-oss", {}, "a swiglu_limit other than 7"),
        ("qwen3.5", {}, "a linear_value_head_dim other than"),
        ("qwen3.5", {"layer_types": [LINEAR, LINEAR]}, "no attention layers"),
        ("qwen3-next", {}, "dense layers, or with norm_topk_prob off"),
        ("nemotron-h", {}, "MLP layers beside those with experts"),
        ("nemotron-latent", {}, "mlp_bias"),
        ("granite4", {}, "a state size that does not divide"),
        ("mamba2-groups", {}, "a time_step_limit, or with biases on Mamba's projections"),
        ("olmo2", {}, "attention_bias"),
        ("smollm3", {}, "no_rope_layers other than every fourth"),
        ("deepseek-v3", {"num_hidden_layers": 27}, "27 layers and a q_lora_rank"),
        ("glm4-moe", {"n_shared_experts": 0}, "no shared expert"),
    ],
)
def test_what_llama_cpp_would_run_differently_is_refused_before_a_weight_is_read(
    model_folder, tmp_path, monkeypatch, family, changes, message
):
    monkeypatch.setattr("anygauge.serving.saved_model.checked_weights", lambda *_: None)
    with pytest.raises(InputError, match=message):
        exported(copy_of(model_folder(family), tmp_path, **changes), tmp_path)
    assert not (tmp_path / "out").exists()


def test_an_adapter_on_transformers_code_is_told_its_way(make_job, tmp_path):
    run = anygauge.train(make_job("model.implementation=transformers", "lora.rank=2", "train.steps=1")).output
    with pytest.raises(InputError, match="then export that folder as GGUF"):
        exported(run, tmp_path)
    assert exported(anygauge.export(run, tmp_path / "hf").folder, tmp_path).is_file()
