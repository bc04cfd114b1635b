"""From a document to a pydantic model: lenient where the meaning is plain, else one clear error."""

from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

from pydantic import BaseModel, ValidationError

from opscope.errors import InputError, closest
from opscope.inputs.document import Document
from opscope.inputs.numbers import both_ways, is_ambiguous, readings
from opscope.inputs.positions import Keys, given_twice
from opscope.inputs.words import broken_character, either, fold, shown, tidy

Model = TypeVar("Model", bound=BaseModel)

_BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True)
_BOOLEANS |= dict.fromkeys(("false", "no", "off", "0"), False)


def validate(document: Document, model: type[Model]) -> Model:
    """Fill the model. An unknown key is an error, whatever the model's own configuration says.

    Leniency reaches fields that are models, lists, dicts, literals, text, numbers and booleans,
    optional or not. Other types, constraints and validators are left to pydantic.
    """
    adapted = _adapt(document, (), document.value, model)
    try:
        return model.model_validate(adapted)
    except ValidationError as errors:
        error = errors.errors()[0]
    if error["type"] == "missing":
        place = document.place(*error["loc"])
        raise InputError(f"{place}: {shown(error['loc'][-1])} is missing; add it")
    fix = error["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    raise wrong_value(document, error["loc"], fix)


def value_at(document: Document, keys: Keys, wanted: Any) -> Any:
    """Return one value as the type wanted, for a file whose keys no model can list."""
    return _adapt(document, *document.find(*keys), wanted)


def wrong_value(document: Document, keys: Keys, fix: str) -> InputError:
    """Return an error with the place, key and value that the keys lead to."""
    keys, value = document.find(*keys)
    names = [key for key in keys if isinstance(key, str)]
    subject = shown(names[-1]) if names else "the file"
    verb = "is" if keys and isinstance(keys[-1], str) else "holds"
    return InputError(f"{document.place(*keys)}: {subject} {verb} {shown(value)}; {fix}")


def _adapt(document: Document, keys: Keys, value: object, wanted: Any) -> object:
    """Return the value in the form that the annotation `wanted` asks for."""
    origin, arguments = get_origin(wanted), get_args(wanted)
    if origin is Annotated:
        return _adapt(document, keys, value, arguments[0])
    if origin in (Union, UnionType):
        others = [argument for argument in arguments if argument is not NoneType]
        if value is None or len(others) > 1:
            return value
        return _adapt(document, keys, value, others[0])
    if origin is list:
        if not isinstance(value, list):
            return [_adapt(document, keys, value, arguments[0])]
        return [_adapt(document, (*keys, i), item, arguments[0]) for i, item in enumerate(value)]
    if origin is dict or (isinstance(wanted, type) and issubclass(wanted, BaseModel)):
        if not isinstance(value, dict):
            raise wrong_value(document, keys, 'write keys with values, as {"key": "value"}')
        if origin is dict:
            return {k: _adapt(document, (*keys, k), v, arguments[1]) for k, v in value.items()}
        return _adapt_fields(document, keys, value, wanted)
    try:
        return _adapt_scalar(value, document.positions[keys].written, wanted)
    except InputError as fix:
        raise wrong_value(document, keys, str(fix)) from None


def _adapt_fields(
    document: Document, keys: Keys, given: dict[str, object], model: type[BaseModel]
) -> dict[str, object]:
    types = {field.alias or name: field.annotation for name, field in model.model_fields.items()}
    names = {fold(name): name for name in types}
    adapted: dict[str, object] = {}
    lines: dict[str, int] = {}
    for key, value in given.items():
        name, line = names.get(fold(key)), document.line(*keys, key)
        if name is None:
            nearest = shown(closest(key[:100], types))
            raise InputError(
                f"{document.file}:{line}: {shown(key)} is no key; closest is {nearest}"
            )
        if name in lines:
            raise given_twice(document.file, name, line, lines[name])
        lines[name] = line
        adapted[name] = _adapt(document, (*keys, key), value, types[name])
    return adapted


def _adapt_scalar(value: object, written: str, wanted: Any) -> object:
    """Return the value as the type wanted, or raise an error that holds only the fix."""
    is_scalar = isinstance(value, str | int | float)
    text = tidy(value) if isinstance(value, str) else written if is_scalar else ""
    if get_origin(wanted) is Literal:
        for choice in get_args(wanted):
            is_text = isinstance(choice, str)
            if fold(choice) == fold(text) if is_text else readings(text).get(".") == choice:
                return choice
        raise InputError(f"write {either(get_args(wanted))}")
    if wanted is bool:
        if text.lower() not in _BOOLEANS:
            raise InputError("write true or false")
        return _BOOLEANS[text.lower()]
    if wanted is str:
        if not is_scalar or isinstance(value, bool):
            raise InputError("write text in double quotes")
        if fix := broken_character(text):
            raise InputError(fix)
        return text
    if wanted in (int, float):
        return _number(value, text, whole=wanted is int)
    return value


def _number(value: object, text: str, whole: bool) -> float:
    if type(value) is int:
        return value
    if text.isdecimal() and len(text) < 100:  # a float would round a long seed
        return int(text)
    found = dict.fromkeys(".,", value) if isinstance(value, float) else readings(text)
    if is_ambiguous(found) and ("," in text or whole):
        raise InputError(f"that is ambiguous, so write {both_ways(found)}")
    number = found.get(".", found.get(","))
    if number is None or (whole and not number.is_integer()):
        raise InputError("write a whole number" if whole else "write a number")
    return int(number) if whole else number
