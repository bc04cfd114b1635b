"""What a run records of a module that computes in another format than its tensors show."""

from opscope.ops.choice import Choice

# The module does nothing, because the one before it has done its work too.
ABSORBED = "absorbed"
# By a module's id, the format that precision rules emulate in it, for as long as they hold.
emulated: dict[int, str] = {}


def hidden_format(module: object) -> str | None:
    """Return a name that values/diff/precision.py knows, or ABSORBED."""
    if getattr(type(module), "MARK", None) == ABSORBED:
        return ABSORBED
    choice = vars(module).get("choice")
    if not isinstance(choice, Choice) or choice.precision == "fp32":
        return None
    if choice.precision == "bf16":
        return "bfloat16"
    # Strong smoothing moves outliers into the weights, up to the error of one scale for them all.
    is_fine = choice.weight_granularity != "per_tensor" and choice.smoothing <= 0.5
    if choice.precision == "weight_only":
        return "int8-weights-per-channel" if is_fine else "int8-weights"
    is_fine &= choice.mode == "dynamic" and choice.activation_granularity != "per_tensor"
    return "int8-per-token" if is_fine else "int8"


def inner_formats(module: object) -> dict[str, str]:
    """Return, by relative path, what a `forward` that stands in for inner modules says of them."""
    return dict(getattr(vars(module).get("forward"), "inner_formats", {}))
