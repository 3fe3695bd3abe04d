"""Resolves a launch command with SGLang's ServerArgs, and prints what the plug-in then decides."""

import sys
import tempfile
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from unittest.mock import MagicMock

from transformers import DeepseekV3Config

from lplb_ext.integrations.serving import tile_for
from lplb_ext.integrations.sglang import batch, plugin

FP8_BLOCK = 128


class StandIns(MetaPathFinder, Loader):
    """For packages that SGLang imports on the way, and that are tied to its version of torch."""

    def find_spec(self, name, *_):
        if name.split(".")[0] in ("torchvision", "compressed_tensors", "gguf"):
            return ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return MagicMock(__path__=[], __spec__=spec)

    def exec_module(self, module):
        pass


def check_sizes():
    """What a server finds out only when it loads the weights, or captures its graphs."""
    from sglang.srt.environ import envs
    from sglang.srt.runtime_context import get_exec, get_parallel

    dense_ranks = get_parallel().moe_dense_tp_size or get_parallel().tp_size
    assert DeepseekV3Config().intermediate_size // dense_ranks % FP8_BLOCK == 0
    largest_batch = get_exec().graph.cuda_graph_config.decode.max_bs
    assert tile_for(get_exec().moe.moe_runner_backend) == 128
    assert largest_batch <= envs.SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK.get()


def may_plan_exactly():
    """When each rank has a full chunk of prefill, or 8,192 tokens if there are no chunks."""
    from sglang.srt.layers import dp_attention
    from sglang.srt.runtime_context import get_schedule

    chunk = get_schedule().chunked_prefill_size
    dp_attention.set_is_extend_in_batch(True)
    dp_attention.set_dp_buffer_len(0, 0, False, [chunk if chunk > 0 else 8192] * 32)
    return (batch.tokens_of_an_eager_prefill() or 0) >= 512 * 32


def decide(command, model):
    from sglang.srt.eplb.lplb_solver import assert_lplb_supported_model
    from sglang.srt.runtime_context import get_context
    from sglang.srt.server_args import prepare_server_args

    assert_lplb_supported_model("DeepseekV3ForCausalLM")
    arguments = prepare_server_args([*command.split(), "--model-path", model, "--device", "cuda"])
    try:
        arguments.resolve_once()
    except ValueError as error:
        return str(error)
    get_context().set_server_args(arguments)
    check_sizes()
    return plugin._wants_us(unpublished=False), plugin._all_processes_have_us(), may_plan_exactly()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as model:
        DeepseekV3Config(architectures=["DeepseekV3ForCausalLM"]).save_pretrained(model)
        sys.meta_path.append(StandIns())
        for command in sys.argv[1:]:
            print(decide(command, model))
