"""The explanation methods, as data: which models each fits, and what it costs."""

from dataclasses import dataclass

from tokencx_core.catalog import ModelSpec
from tokencx_core.errors import InvalidOption, option

TOKEN_CX = "token_cx"


@dataclass(frozen=True)
class Method:
    name: str
    description: str
    passes: float  # the arithmetic of one map, in plain forward passes
    samples: int | None = None  # how many changed copies of the image it runs by default
    vit_only: bool = False
    per_class: bool = True  # whether its map depends on the class, as `versus` needs
    title: str = ""  # the name that pages and reports show

    def fits(self, spec: ModelSpec) -> bool:
        if self.name == TOKEN_CX:  # a label-free bank needs no head
            return spec.has_concepts
        return spec.has_head and (not self.vit_only or (spec.plain_vit and spec.fast_path))

    def check(
        self,
        spec: ModelSpec,
        *,
        interventions: bool,
        contributions: bool = False,
        versus: bool = False,
    ) -> None:
        """Raise `InvalidOption` unless the model and these options can be used with the method."""
        if not self.fits(spec):
            if not spec.has_head:
                raise InvalidOption(
                    f"The method {self.name} explains a class, and {spec.name} has no head; "
                    f"leave out {option('method')}, or give it a head with `tokencx models probe`."
                )
            others = ", ".join(name for name, method in METHODS.items() if method.fits(spec))
            if self.name == TOKEN_CX:
                raise InvalidOption(
                    f"{_lacks_concepts(spec)}, or name one of the methods {others}."
                )
            kind = " with standard blocks and class-token pooling" if spec.plain_vit else ""
            raise InvalidOption(
                f"The method {self.name} needs a plain ViT{kind}, which {spec.name} is not; "
                f"choose another model, or one of the methods {others}."
            )
        if self.name != TOKEN_CX and (interventions or contributions):
            asked = option("interventions" if interventions else "contributions")
            raise InvalidOption(f"{self.name} has no concepts; leave out the option {asked}.")
        if (contributions or versus) and not spec.has_head:
            asked = option("contributions" if contributions else "versus")
            raise InvalidOption(
                f"The option {asked} needs logits, and {spec.name} has no head; leave it out, "
                "or give the model a head with `tokencx models probe`."
            )
        advice = f"leave out {option('versus')}"
        if versus and not self.per_class:
            raise InvalidOption(f"{self.name} is the same for every class; {advice}.")
        if versus and (spec.activation == "regression" or len(spec.classes) < 2):
            raise InvalidOption(f"{spec.name} does not choose among classes; {advice}.")


METHODS = {
    method.name: method
    for method in (
        Method(
            TOKEN_CX,
            "Splits a class's evidence into concepts that were learned from its photos.",
            1.1,
            title="Token-CX",
        ),
        Method("saliency", "The size of the logit's gradient at each pixel.", 2, title="Gradient"),
        Method("input_x_gradient", "Each pixel times its gradient.", 2, title="Input x gradient"),
        Method(
            "grad_cam",
            "The last feature map, weighted by its mean gradient.",
            1.1,
            title="Grad-CAM",
        ),
        Method(
            "grad_cam_pp",
            "Grad-CAM++: weighted by positive gradients alone.",
            1.1,
            title="Grad-CAM++",
        ),
        Method(
            "rollout",
            "Attention multiplied through all blocks; the same for every class.",
            1,
            vit_only=True,
            per_class=False,
            title="Attention rollout",
        ),
        Method(
            "attn_lrp",
            "AttnLRP: relevance passed back through attention, with the gamma rule.",
            4,
            vit_only=True,
            title="AttnLRP",
        ),
        Method(
            "res_lrp",
            "ResLRP: AttnLRP with a rule against terms that cancel in the residual sums.",
            4,
            vit_only=True,
            title="ResLRP",
        ),
        Method(
            "libra_fullgrad",
            "Libra FullGrad+: every block's input and every bias, times a balanced gradient.",
            2,
            title="Libra FullGrad+",
        ),
        Method(
            "integrated_gradients",
            "Gradients along the path from a blank image.",
            100,
            50,
            title="Integrated gradients",
        ),
        Method(
            "smoothgrad", "The mean size of the gradient under noise.", 40, 20, title="SmoothGrad"
        ),
        Method("vargrad", "The variance of the gradient under noise.", 40, 20, title="VarGrad"),
        Method(
            "gradient_shap",
            "Gradients at random points between blank and image.",
            40,
            20,
            title="GradientSHAP",
        ),
        Method(
            "occlusion",
            "The logit's drop when a sliding window is hidden.",
            785,
            784,
            title="Occlusion",
        ),
        Method(
            "rise",
            "Random masks, weighted by the probability that each leaves.",
            500,
            500,
            title="RISE",
        ),
        Method(
            "lime",
            "A sparse linear fit of the logit to randomly hidden cells.",
            100,
            100,
            title="LIME",
        ),
    )
}


def require_concepts(spec: ModelSpec) -> None:
    if not METHODS[TOKEN_CX].fits(spec):
        raise InvalidOption(
            f"{_lacks_concepts(spec)}, or use a method such as grad_cam, which needs no bank."
        )


def _lacks_concepts(spec: ModelSpec) -> str:
    return (
        f"{spec.name} has no concepts, since no feature map was chosen for them; "
        f"run `tokencx models set {spec.name} --concepts`"
    )


def find_method(name: str) -> Method:
    if name not in METHODS:
        raise InvalidOption(f"There is no method {name[:80]!r}; use {', '.join(METHODS)}.")
    return METHODS[name]
