"""Megatron's other programs take the flags of pretrain_gpt.py, so only a few signs tell their jobs apart."""

from pathlib import PurePath

from anygauge.dialects.reading import Reading
from anygauge.dialects.rules import no_effect, table

_OWN_FLAGS = {
    "BERT or T5": "bert_* mask_prob short_seq_prob output_bert_embeddings decoder_seq_length",
    "a retriever": """ict_* biencoder_* retriever_* indexer_batch_size indexer_log_interval titles_data_path
        query_in_block_prob use_one_sent_docs evidence_data_path block_data_path embedding_path report_topk_accuracies
        faiss_use_gpu""",
    "a model that sees images": """img_h img_w img_dim patch_dim num_classes num_channels dino_* vision_pretraining_type
        vision_backbone_type swin_backbone_type classes_fraction data_per_class_fraction head_lr_mult mask_type
        mask_factor iter_per_epoch""",
}

KEYS = table(*(no_effect(f"it is for {model}", names) for model, names in _OWN_FLAGS.items()))


def refuse_them(reading: Reading) -> None:
    if reading.found.has_file:  # a file lists every key, and only pretrain_gpt.py reads one
        return
    for key, verdict in list(reading.found.verdicts.items()):
        if verdict.detail.removeprefix("it is for ") in _OWN_FLAGS:
            reading.refuse(key, f"{verdict.detail}, and only pretrain_gpt.py's jobs are supported")
    name = PurePath(reading["vocab_file"] or "vocab.json").name.lower()
    is_gpt2s = reading.has("merge_file") or (name.endswith(".json") and "bert" not in name)
    if not is_gpt2s and not reading.has("tokenizer_type"):
        reading.refuse(
            "vocab_file",
            "without merge_file this is a job of pretrain_bert.py, which is not supported. For GPT, add merge_file",
        )
