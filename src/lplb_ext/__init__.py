"""Small linear programs and mixture-of-experts load balancing on GPUs.

Importing the package registers its ops under `torch.ops.lplb`.
"""

from lplb_ext import sglang, sparse, training, transformers
from lplb_ext.balance.balancer import Balancer, Route, Statistics
from lplb_ext.balance.load_file import save_loads
from lplb_ext.dense.solve import solve_spd, solve_spd_ex, solve_triangular
from lplb_ext.ipm.balancing_lp import BalancingLP, balancing_lp
from lplb_ext.ipm.reference import solve_ipm_torch_reference
from lplb_ext.ipm.solve import solve_ipm, warmup
from lplb_ext.lp.linprog import LinprogResult, linprog
from lplb_ext.lp.solve import LPSolution, solve_lp
from lplb_ext.parallel.balanced import BalancedExperts
from lplb_ext.parallel.owner.layer import ExpertParallel
from lplb_ext.parallel.swiglu import swiglu
from lplb_ext.placement.rebalance import rebalance_experts

__all__ = [
    "BalancedExperts",
    "Balancer",
    "BalancingLP",
    "ExpertParallel",
    "LPSolution",
    "LinprogResult",
    "Route",
    "Statistics",
    "balancing_lp",
    "linprog",
    "rebalance_experts",
    "save_loads",
    "sglang",
    "solve_ipm",
    "solve_ipm_torch_reference",
    "solve_lp",
    "solve_spd",
    "solve_spd_ex",
    "solve_triangular",
    "sparse",
    "swiglu",
    "training",
    "transformers",
    "warmup",
]
