"""Tiny random models."""

import pytest
import torch

transformers = pytest.importorskip("transformers", minversion="5.27")

COMMON = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 16,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8}
KINDS = {
    "qwen3_moe": {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "mixtral": {"num_local_experts": 8},
    "deepseek_v3": {
        **_LATENT,
        "v_head_dim": 8,
        "n_routed_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 16,
        "n_group": 2,
        "topk_group": 1,
        "first_k_dense_replace": 1,
    },
    # With biases, and transposed weights.
    "gpt_oss": {"num_local_experts": 8, "num_experts_per_tok": 2, "head_dim": 16},
    # With a weight for each expert in a child module.
    "ergo": {"num_local_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
}


def tiny(kind, **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **{**COMMON, **KINDS.get(kind, {})})
    return transformers.AutoModelForCausalLM.from_config(config, **options)


def save_with_tokenizer(kind, folder):
    """Its words are w0 to w63."""
    import tokenizers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(64)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    tiny(kind).save_pretrained(folder)


def with_lora(model, seed=0, **targets):
    peft = pytest.importorskip("peft")
    torch.manual_seed(seed)
    return peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False, **targets))


def trainer_for(model, device, folder, **options):
    """The stock `Trainer`, for six steps. Few distinct tokens load the experts unevenly."""
    tokens = torch.randint(3, 9, (96, 12), generator=torch.Generator().manual_seed(0))
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=6,
        per_device_train_batch_size=2,
        learning_rate=1e-2,
        adam_epsilon=1e-3,  # or Adam would turn the rounding of a gradient of 0 into a full step
        use_cpu=device == "cpu",
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        **options,
    )
    dataset = [{"input_ids": row, "labels": row} for row in tokens]
    return transformers.Trainer(model, arguments, train_dataset=dataset)
