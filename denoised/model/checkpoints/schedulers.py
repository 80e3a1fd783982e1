"""From a diffusers scheduler's config to the process that the model was trained on."""

import re
from pathlib import Path

from denoised.errors import UserError
from denoised.model.checkpoints.configs import Config, parse, read_json
from denoised.model.diffusion.schedule import Schedule

OURS = "DenoisedScheduler"  # Under diffusers' name, another process would load and be sampled as the wrong one.

# These all step through the chain of Ho et al., and differ only in how.
_OF_THE_CHAIN = re.compile(
    "DDPM(Parallel)?|DDIM(Parallel)?|PNDM|RePaint|UniPCMultistep|DEISMultistep|SASolver"
    "|DPMSolver(Multistep|Singlestep|SDE)|(Euler|EulerAncestral|Heun|LMS|KDPM2|KDPM2Ancestral)Discrete"
)
_OTHER_FAMILIES = {
    "CMStochasticIterative|ConsistencyDecoder|LCM|TCD|SCM": "a consistency model, which jumps straight to the picture",
    "EDM.*|CosineDPMSolverMultistep|KarrasVe": "an EDM model, whose network is scaled for each noise level",
    "Flow.*": "a flow-matching model, whose network predicts a velocity along straight paths",
}
# These choose how a solver steps; they say nothing of how the model was trained.
_SOLVER_SETTINGS = {"dynamic_thresholding_ratio", "sample_max_value", "tensor_format", "skip_prk_steps", "eta"}
_SOLVER_SETTINGS |= {"algorithm_type", "solver_order", "solver_type", "lower_order_final", "euler_at_final"}
_SOLVER_SETTINGS |= {"final_sigmas_type", "lambda_min_clipped", "predict_x0", "disable_corrector", "solver_p"}
_SOLVER_SETTINGS |= {"use_karras_sigmas", "use_exponential_sigmas", "use_beta_sigmas", "use_lu_lambdas"}
_SOLVER_SETTINGS |= {"flow_shift", "time_shift_type", "shift_terminal", "sigma_min", "sigma_max"}
_SOLVER_SETTINGS |= {"interpolation_type", "timestep_type", "noise_sampler_seed"}
_SOLVER_SETTINGS |= {"predictor_order", "corrector_order", "tau_func"}
_FLOW_SWITCHES = {"use_flow_sigmas", "use_dynamic_shifting"}
_SCORE_SOLVER_SETTINGS = {"snr", "sampling_eps", "correct_steps", "tensor_format"}
_SCORE_DEFAULTS = {"num_train_timesteps": 2000, "sigma_max": 1348.0}


def read_schedule(path: Path, is_latent: bool) -> Schedule:
    config = {name: value for name, value in read_json(path).items() if value is not None}
    kind = str(config.get("_class_name", "DDPMScheduler"))
    if kind == OURS:
        return parse(Schedule, config, path)
    if kind == "ScoreSdeVeScheduler":
        process = {"process": "ve-sde", "score_network": True}
        return parse(Schedule, _SCORE_DEFAULTS | config | process, path, _SCORE_SOLVER_SETTINGS)
    _check_family(kind, config)
    if "predict_epsilon" in config:  # Early diffusers' spelling of prediction_type.
        config.setdefault("prediction_type", "epsilon" if config.pop("predict_epsilon") else "sample")
    if kind.endswith("DiscreteScheduler"):
        config.setdefault("timestep_spacing", "linspace")
    if is_latent:  # Latents have no bounds.
        config.setdefault("clip_sample", False)
    return parse(Schedule, config, path, _SOLVER_SETTINGS | _FLOW_SWITCHES)


def as_text_pipelines_run_it(schedule: Schedule, path: Path, is_sdxl: bool) -> Schedule:
    """They mend settings that many files have wrong: latents are never clipped, and SD's steps are offset by one."""
    changes = {"clip_sample": False, "names_spacing": "timestep_spacing" in read_json(path)}
    return Schedule.model_validate(schedule.model_dump() | changes | ({} if is_sdxl else {"steps_offset": 1}))


def config_of(schedule: Schedule) -> Config:
    ours = {"process", "sigma_min", "sigma_max", "set_alpha_to_one", "score_network", "names_spacing"}
    unused = {name for name in ours if getattr(schedule, name) == Schedule.model_fields[name].default}
    return {
        "_class_name": "DDPMScheduler" if schedule.process == "ddpm" else OURS,
        **schedule.model_dump(exclude=unused),
    }


def _check_family(kind: str, config: Config) -> None:
    name = kind.removesuffix("Scheduler")
    if any(config.get(switch) for switch in _FLOW_SWITCHES) or config.get("prediction_type") == "flow_prediction":
        name = "Flow"
    elif config.get("timestep_type") == "continuous":
        name = "EDM"
    for pattern, family in _OTHER_FAMILIES.items():
        if re.fullmatch(pattern, name):
            raise UserError(f"its {kind} says that it is {family}; sampling those is not implemented")
    if not _OF_THE_CHAIN.fullmatch(name):
        raise UserError(f"the process of its {kind} is not implemented")
    if config.get("thresholding"):
        raise UserError(
            "its scheduler asks for dynamic thresholding, which is not implemented;"
            ' with "thresholding": false in scheduler_config.json, it is sampled with plain clipping'
        )
