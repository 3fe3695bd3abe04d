"""A vLLM worker's model and EPLB state, from vLLM's own classes, on the CPU."""

import json
from contextlib import contextmanager

import torch

EXPERTS, SPARE, TOP_K, HIDDEN, LAYERS = 8, 2, 2, 64, 2
ARCHITECTURES = {"qwen3_moe": "Qwen3MoeForCausalLM", "mixtral": "MixtralForCausalLM"}
ENVIRONMENT = {
    "VLLM_TARGET_DEVICE": "cpu",
    "CUDA_VISIBLE_DEVICES": "",  # or vLLM turns Triton off, and then refuses the CPU
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
}


def write_model(folder, kind):
    """Qwen3-MoE uses sequence parallelism where it can, and Mixtral never does."""
    sizes = {"hidden_size": HIDDEN, "intermediate_size": 64, "moe_intermediate_size": 64}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32}
    config = {
        "architectures": [ARCHITECTURES[kind]],
        "model_type": kind,
        "vocab_size": 128,
    }
    moe = {"num_experts": EXPERTS, "num_experts_per_tok": TOP_K, "num_hidden_layers": LAYERS}
    moe["num_local_experts"] = EXPERTS
    (folder / "config.json").write_text(json.dumps({**config, **sizes, **heads, **moe}))


@contextmanager
def groups(folder, rank, tensor_parallel, data_parallel):
    """Gives the configuration."""
    from vllm import config as configs
    from vllm.distributed import parallel_state
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    size = tensor_parallel * data_parallel
    torch.distributed.init_process_group(
        "gloo", f"file://{folder}/store", rank=rank, world_size=size
    )
    parallel = configs.ParallelConfig(
        tensor_parallel_size=tensor_parallel,
        data_parallel_size=data_parallel,
        data_parallel_rank=rank // tensor_parallel,
        enable_expert_parallel=True,
    )
    model = configs.ModelConfig(
        str(folder), skip_tokenizer_init=True, dtype="bfloat16", enforce_eager=True
    )
    config = configs.VllmConfig(model_config=model, parallel_config=parallel)
    # The configuration refuses EPLB on a CPU, where vLLM has no kernel to map the ids.
    parallel.enable_eplb = True
    parallel.eplb_config = configs.EPLBConfig(
        window_size=2,
        step_interval=100,
        num_redundant_experts=SPARE,
        use_async=False,
        communicator="torch_gloo",
    )
    with configs.set_current_vllm_config(config):
        parallel_state.init_distributed_environment(size, rank, local_rank=rank, backend="gloo")
        parallel_state.initialize_model_parallel(tensor_parallel, backend="gloo")
        yield config


def load(config, naive=False, layers_elsewhere=0):
    """With `naive`, the layers gather all tokens before they route.

    `layers_elsewhere` are counted as DeepSeek counts those of other pipeline stages.
    """
    from vllm.distributed.eplb.eplb_state import EplbState
    from vllm.model_executor.model_loader.utils import initialize_model

    config.compilation_config.static_forward_context.clear()
    model = initialize_model(config)
    model.num_moe_layers += layers_elsewhere
    for layer in [] if naive else model.moe_layers:
        layer._quant_method._init_moe_kernel(layer.routed_experts)
    state = EplbState(config.parallel_config, torch.device("cpu"))
    state.add_model(model, config.model_config)
    return model, state
