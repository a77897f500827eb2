"""Attribution methods that give a saliency map and no concepts.

A method takes a `Probe` and returns [rows, columns] at its own resolution, neither scaled nor
clipped. x is the normalised image, f the target's logit and g = df/dx.
"""

from collections.abc import Callable

from torch import Tensor

from tokencx_worker.engine.methods.gradients.gradient_shap import gradient_shap
from tokencx_worker.engine.methods.gradients.input_x_gradient import input_x_gradient
from tokencx_worker.engine.methods.gradients.integrated_gradients import integrated_gradients
from tokencx_worker.engine.methods.gradients.noise import smoothgrad, vargrad
from tokencx_worker.engine.methods.gradients.saliency import saliency
from tokencx_worker.engine.methods.layers.attn_lrp import attn_lrp
from tokencx_worker.engine.methods.layers.grad_cam import grad_cam
from tokencx_worker.engine.methods.layers.grad_cam_pp import grad_cam_pp
from tokencx_worker.engine.methods.layers.libra_fullgrad import libra_fullgrad
from tokencx_worker.engine.methods.layers.res_lrp import res_lrp
from tokencx_worker.engine.methods.layers.rollout import rollout
from tokencx_worker.engine.methods.occluding.lime import lime
from tokencx_worker.engine.methods.occluding.occlusion import occlusion
from tokencx_worker.engine.methods.occluding.rise import rise
from tokencx_worker.engine.methods.probe import Probe

ONE_PASS: dict[str, Callable[[Probe], Tensor]] = {
    "saliency": saliency,
    "input_x_gradient": input_x_gradient,
    "grad_cam": grad_cam,
    "grad_cam_pp": grad_cam_pp,
    "rollout": rollout,
    "attn_lrp": attn_lrp,
    "res_lrp": res_lrp,
    "libra_fullgrad": libra_fullgrad,
}
SAMPLING: dict[str, Callable[[Probe, int], Tensor]] = {
    "integrated_gradients": integrated_gradients,
    "smoothgrad": smoothgrad,
    "vargrad": vargrad,
    "gradient_shap": gradient_shap,
    "occlusion": occlusion,
    "rise": rise,
    "lime": lime,
}


def attribute(method: str, probe: Probe, samples: int | None = None) -> Tensor:
    """The method's map, on the host. Only the sampling methods take `samples`."""
    found = ONE_PASS[method](probe) if samples is None else SAMPLING[method](probe, samples)
    return found.float().cpu()
