"""From `columns=` and a schema to what each array of a batch is made of."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from decimal import Decimal
from enum import Enum, auto
from numbers import Real
from typing import Any

import numpy as np
import pyarrow as pa

from memferry.arrays.dtypes import DType
from memferry.loader.categories import Categories, is_text
from memferry.loader.features import Feature
from memferry.parquet.dataset import Dataset
from memferry.parquet.kinds import dtype_of, is_number, is_plain_list, storage_of

Columns = Iterable[str] | Mapping[str, str | Iterable[str] | Feature] | None


class Form(Enum):
    CELLS = auto()  # one value of each column to a row
    PADDED = auto()  # a list to a row
    RAGGED = auto()  # values and offsets


@dataclass(frozen=True, eq=False)
class Input:
    """One column of an output."""

    field: Any
    dtype: DType  # of its numbers once they are on the device
    on_host: bool  # it holds no numbers until the host has made them
    categories: Categories | None
    fill: Any  # a number that the output's type holds, or None
    advice: str  # for a null that has no fill

    @property
    def name(self) -> str:
        return str(self.field.name)


@dataclass(frozen=True, eq=False)
class Output:
    name: str
    form: Form
    inputs: list[Input]
    dtype: DType
    row_shape: tuple[int, ...]
    buckets: int  # if integers are hashed as they are placed, else 0

    @property
    def width(self) -> int:
        return math.prod(self.row_shape)


def is_float(dtype: DType) -> bool:
    return dtype.kind not in "biu"


def bounds_of(dtype: DType) -> tuple[int, int]:
    """What may be converted to an integer type."""
    if dtype.kind == "b":
        return 0, 1
    return int(np.iinfo(dtype).min), min(int(np.iinfo(dtype).max), 2**63 - 1)


def resolve(dataset: Dataset, columns: Columns, fill: Any, id_dtype: DType) -> list[Output]:
    if isinstance(columns, Feature) or (isinstance(columns, list | tuple) and Feature in map(type, columns)):
        raise TypeError("a Feature needs a name for its array: write columns={'name': mf.Feature(...)}")
    if isinstance(columns, Mapping):
        features = {
            name: made if isinstance(made, Feature) else Feature(made) for name, made in columns.items()
        }
    else:
        features = {field.name: Feature(field.name) for field in dataset.fields(columns)}
    if not features:
        raise ValueError("columns is empty, so a batch would hold nothing")
    names = {
        name: [made.names] if isinstance(made.names, str) else made.names for name, made in features.items()
    }
    fields = {
        field.name: field for field in dataset.fields([each for some in names.values() for each in some])
    }
    if isinstance(fill, Mapping):
        dataset.fields([name for name in fill if name not in features])
    return [
        _output(name, feature, [fields[each] for each in names[name]], fill, id_dtype)
        for name, feature in features.items()
    ]


def _output(name: str, feature: Feature, fields: list[Any], fill: Any, id_dtype: DType) -> Output:
    form, row_shape = _shape(feature, fields)
    kinds = [_element_type(field, feature) for field in fields]
    categories = _categories(feature, fields, kinds)
    held_as = [_held_as(kind) if categories is None else np.dtype(np.int64) for kind in kinds]
    # A column of nothing but nulls has no say, or it would turn the integers beside it into floats.
    typed = [own for own, kind in zip(held_as, kinds, strict=True) if not pa.types.is_null(kind)] or held_as
    dtype = feature.dtype or (np.result_type(*typed) if categories is None else id_dtype)
    if feature.dtype is None and is_float(dtype) and not any(map(is_float, typed)):
        raise TypeError(f"no integer type holds all the columns of {name!r}; give its Feature a dtype")
    if categories is not None and (
        is_float(dtype) or not all(_holds(dtype, end) for end in categories.bounds)
    ):
        raise ValueError(f"the ids of {name!r} go up to {categories.bounds[1]:,}, which {dtype} cannot hold")
    buckets = 0
    if feature.vocabulary is None and feature.hash_buckets and not any(map(is_text, kinds)):
        buckets, categories, held_as = feature.hash_buckets, None, list(map(_held_as, kinds))
    inputs = []
    for field, numbers in zip(fields, held_as, strict=True):
        on_host = categories is not None or not is_number(_stored_element(field.type))
        chosen = _fill(name, feature, field.name, fill, dtype, categories)
        inputs.append(Input(field, numbers, on_host, categories, *chosen))
    return Output(name, form, inputs, dtype, row_shape, buckets)


def _shape(feature: Feature, fields: list[Any]) -> tuple[Form, tuple[int, ...]]:
    lists = [field for field in fields if is_plain_list(storage_of(field.type))]
    if not lists:
        if feature.pad_to is not None:
            raise TypeError(f"pad_to is for a list column, and {fields[0].name!r} is {fields[0].type}")
        return Form.CELLS, () if isinstance(feature.names, str) else (len(fields),)
    if len(fields) > 1:
        raise TypeError(f"column {lists[0].name!r} holds lists, so it cannot be stacked with others")
    width = feature.pad_to or getattr(storage_of(lists[0].type), "list_size", None)
    return (Form.RAGGED, ()) if width is None else (Form.PADDED, (width,))


def _stored_element(kind: Any) -> Any:
    kind = storage_of(kind)
    return storage_of(kind.value_type) if is_plain_list(kind) else kind


def _element_type(field: Any, feature: Feature) -> Any:
    kind = _stored_element(field.type)
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    if is_text(kind) and feature.vocabulary is None and feature.hash_buckets is None:
        raise TypeError(
            f"column {field.name!r} holds strings: leave it out of columns=, or turn it into ids with "
            f"mf.Feature({field.name!r}, vocabulary=...) or hash_buckets=..."
        )
    if not (is_text(kind) or is_number(kind) or pa.types.is_decimal(kind) or pa.types.is_null(kind)):
        raise TypeError(
            f"column {field.name!r} is {field.type}, which no array can hold; leave it out of columns="
        )
    # Databases export their integers as decimals, and float64 would round the large ones.
    if pa.types.is_decimal(kind) and (
        kind.scale <= 0 if feature.dtype is None else not is_float(feature.dtype)
    ):
        return pa.int64()
    return kind


def _held_as(kind: Any) -> DType:
    if pa.types.is_boolean(kind):
        return np.dtype(bool)
    return dtype_of(kind) if is_number(kind) and not pa.types.is_null(kind) else np.dtype(np.float64)


def _categories(feature: Feature, fields: list[Any], kinds: list[Any]) -> Categories | None:
    if feature.vocabulary is None and feature.hash_buckets is None:
        return None
    of_text = any(map(is_text, kinds))
    for field, kind in zip(fields, kinds, strict=True):
        if not (pa.types.is_null(kind) or (is_text(kind) if of_text else pa.types.is_integer(kind))):
            raise TypeError(
                f"ids are made of strings alone or of integers alone, and {field.name!r} is {field.type}"
            )
    return Categories(feature, of_text)


def _fill(
    output: str, feature: Feature, column: str, general: Any, dtype: DType, categories: Categories | None
) -> tuple[Any, str]:
    """The narrowest one that is given. One for the whole loader need not suit columns with no nulls."""
    fill, is_specific = feature.fill, feature.fill is not None or isinstance(general, Mapping)
    if fill is None:
        fill = general.get(column, general.get(output)) if isinstance(general, Mapping) else general
    if fill is None:
        return None, "say what stands for them with fill="
    if isinstance(fill, str | bytes) and categories is not None and categories.of_text:
        number = categories.encode(pa.chunked_array([[fill]]), column, may_be_unknown=True)[0].as_py()
        fill = fill if number is None else number
    if isinstance(fill, Decimal):
        fill = int(fill) if fill.is_finite() and fill == int(fill) else float(fill)
    if _holds(dtype, fill):
        return fill, ""
    objection = f"fill={fill!r} does not suit {output!r}, which is {dtype}"
    if is_specific or (is_float(dtype) and isinstance(fill, Real)):  # which NaN must not replace
        raise ValueError(objection)
    return None, objection


def _holds(dtype: DType, value: Any) -> bool:
    if not isinstance(value, Real | np.bool_):
        return False
    if is_float(dtype):
        with np.errstate(over="ignore"):
            return math.isinf(value) or not np.isinf(np.array(value, dtype))
    low, high = bounds_of(dtype)
    return bool(low <= value <= high and value == int(value))  # type: ignore[arg-type,operator]
