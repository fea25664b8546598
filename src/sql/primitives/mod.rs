//! The functions, written in Rust, from which the dialects' own are defined where DataFusion has none of that meaning.
//!
//! A primitive has no signature. Its result's type is found by running it on no rows, and so is a refusal that
//! depends only on types.

pub mod cast;
mod json;
mod layouts;
mod numbers;
mod patterns;
mod text;
pub mod times;

use std::sync::{Arc, LazyLock};

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, Int64Array, StringViewArray, new_empty_array};
use arrow::buffer::NullBuffer;
use arrow::compute::kernels::numeric;
use arrow::datatypes::{DataType, Field, FieldRef};
use datafusion::common::ScalarValue;
use datafusion::logical_expr::{
    ColumnarValue, Expr, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility,
};

use super::dialect::{differs, unsure};
use crate::model::{Dialect, Error, Result};

type Outcome = Result<ArrayRef>;

fn find(name: &str) -> Option<fn(&Arguments) -> Outcome> {
    Some(match name {
        "_add" => |arguments| numbers::arithmetic(arguments, numbers::Operator::Add),
        "_subtract" => |arguments| numbers::arithmetic(arguments, numbers::Operator::Subtract),
        "_multiply" => |arguments| numbers::arithmetic(arguments, numbers::Operator::Multiply),
        "_divide" => |arguments| numbers::arithmetic(arguments, numbers::Operator::Divide),
        "_modulo" => |arguments| numbers::arithmetic(arguments, numbers::Operator::Modulo),
        "_checked_add" => |arguments| numeric::add(&arguments.arrays[0], &arguments.arrays[1]).map_err(failed),
        "_checked_subtract" => |arguments| numeric::sub(&arguments.arrays[0], &arguments.arrays[1]).map_err(failed),
        "_checked_multiply" => |arguments| numeric::mul(&arguments.arrays[0], &arguments.arrays[1]).map_err(failed),
        "_checked_negate" => |arguments| numeric::neg(&arguments.arrays[0]).map_err(failed),
        "_round" => numbers::round,
        "_rough_integer" => numbers::rough_integer,
        "_checked_sum" => numbers::checked_sum,
        "_average" => numbers::average,
        "_upper" => |arguments| text::change_case(arguments, true),
        "_lower" => |arguments| text::change_case(arguments, false),
        "_initcap" => text::initcap,
        "_like_pattern" => text::like_pattern,
        "_matches" => patterns::matches,
        "_extract" => patterns::extract,
        "_replace" => patterns::replace,
        "_shift" => times::shift,
        "_truncate" => times::truncate,
        "_part" => times::part,
        "_boundaries" => times::boundaries,
        "_whole_units" => times::whole_units,
        "_between" => times::between,
        "_scale_interval" => times::scale_interval,
        "_micros" => times::micros,
        "_from_micros" => times::from_micros,
        "_zoned" => |arguments| times::in_zone(&arguments.arrays[0], Some("UTC")),
        "_zoneless" => |arguments| times::in_zone(&arguments.arrays[0], None),
        "_shown_in" => times::shown_in,
        "_wall_in" => times::wall_in,
        "_instant_of" => times::instant_of,
        "_format" => layouts::format,
        "_parse" => layouts::parse,
        "_member" => json::member,
        "_json_path" => json::path,
        "_json_text" => json::text,
        "_any_null" => any_null,
        "_unless" => unless,
        "_refuse" => |arguments| Err(differs(arguments.dialect, arguments.constant(0)?)),
        _ => return None,
    })
}

/// The values that a primitive is given.
pub struct Arguments {
    pub dialect: Dialect,
    pub arrays: Vec<ArrayRef>,
    constants: Vec<Option<ScalarValue>>,
    rows: usize,
}

impl Arguments {
    fn text(&self, position: usize) -> Result<StringViewArray> {
        Ok(arrow::compute::cast(&self.arrays[position], &DataType::Utf8View)?.as_string_view().clone())
    }

    /// Integers, or the microseconds of timestamps.
    fn integers(&self, position: usize) -> Result<Int64Array> {
        Ok(arrow::compute::cast(&self.arrays[position], &DataType::Int64)?.as_primitive().clone())
    }

    fn data_type(&self, position: usize) -> &DataType {
        self.arrays[position].data_type()
    }

    /// The text of an argument that is a literal.
    fn constant(&self, position: usize) -> Result<String> {
        let constant = self.constants[position].as_ref().map(ScalarValue::to_string);
        constant
            .ok_or_else(|| Error::config(format!("the SQL is not valid: argument {} must be a literal", position + 1)))
    }

    fn nulls(&self) -> Option<NullBuffer> {
        self.arrays.iter().fold(None, |nulls, array| NullBuffer::union(nulls.as_ref(), array.logical_nulls().as_ref()))
    }

    /// Computes each row in which no argument is NULL. The others give NULL.
    fn each<T, A: FromIterator<Option<T>>>(&self, mut compute: impl FnMut(usize) -> Result<Option<T>>) -> Result<A> {
        let nulls = self.nulls();
        let is_null = |row| nulls.as_ref().is_some_and(|nulls| nulls.is_null(row));
        (0..self.rows).map(|row| if is_null(row) { Ok(None) } else { compute(row) }).collect()
    }

    fn each_text<T: AsRef<str>>(&self, compute: impl FnMut(usize) -> Result<Option<T>>) -> Outcome {
        Ok(Arc::new(self.each::<T, StringViewArray>(compute)?))
    }

    fn each_integer(&self, mut compute: impl FnMut(usize) -> Result<i64>) -> Outcome {
        Ok(Arc::new(self.each::<_, Int64Array>(|row| compute(row).map(Some))?))
    }
}

/// Remembers what was made of the last text, as a pattern or a layout is nearly always the same in every row.
struct Last<T>(Option<(String, T)>);

impl<T> Last<T> {
    fn get(&mut self, text: &str, make: impl FnOnce(&str) -> Result<T>) -> Result<&T> {
        let kept = self.0.take().filter(|(last, _)| last == text);
        let kept = kept.map_or_else(|| make(text).map(|made| (text.to_owned(), made)), Ok)?;
        Ok(&self.0.insert(kept).1)
    }
}

/// A failure that the warehouse would have too.
fn failed(cause: impl std::fmt::Display) -> Error {
    let cause = cause.to_string();
    Error::refused(format!("the SQL failed: {cause}")).quoting(&cause)
}

fn any_null(arguments: &Arguments) -> Outcome {
    let nulls = arguments.nulls().unwrap_or_else(|| NullBuffer::new_valid(arguments.rows));
    Ok(Arc::new(BooleanArray::new(!nulls.inner(), None)))
}

/// `_unless(value, condition, what)` is the value, and refuses the rows for which that would not be the warehouse's.
fn unless(arguments: &Arguments) -> Outcome {
    match arguments.arrays[1].as_boolean_opt().is_some_and(|condition| condition.true_count() > 0) {
        true => Err(unsure(arguments.dialect, arguments.constant(2)?)),
        false => Ok(arguments.arrays[0].clone()),
    }
}

#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Primitive {
    name: String,
    dialect: Dialect,
    /// Present in a cast.
    target: Option<cast::Target>,
}

impl Primitive {
    pub fn named(name: &str, dialect: Dialect) -> Option<ScalarUDF> {
        find(name).map(|_| Self { name: name.to_owned(), dialect, target: None }.into())
    }

    pub fn cast(target: cast::Target, dialect: Dialect) -> ScalarUDF {
        Self { name: format!("{target:?}"), dialect, target: Some(target) }.into()
    }

    pub fn is_cast(&self) -> bool {
        self.target.is_some()
    }

    fn run(&self, arrays: Vec<ArrayRef>, constants: Vec<Option<ScalarValue>>, rows: usize) -> Outcome {
        if let Some(target) = &self.target {
            return cast::cast(&arrays[0], target, self.dialect);
        }
        let run = find(&self.name).ok_or_else(|| differs(self.dialect, &self.name))?;
        run(&Arguments { dialect: self.dialect, arrays, constants, rows })
    }

    /// The type of its result for these arguments, or why it refuses them.
    pub fn result_type(&self, types: &[DataType], constants: Vec<Option<ScalarValue>>) -> Result<DataType> {
        Ok(self.run(types.iter().map(new_empty_array).collect(), constants, 0)?.data_type().clone())
    }
}

/// For a function that converts its arguments itself.
pub static ANY_ARGUMENTS: LazyLock<Signature> = LazyLock::new(|| Signature::variadic_any(Volatility::Immutable));

impl ScalarUDFImpl for Primitive {
    fn name(&self) -> &str {
        &self.name
    }

    fn signature(&self) -> &Signature {
        &ANY_ARGUMENTS
    }

    /// A column that has no alias is named after its `sum`, and not after the check of it.
    fn schema_name(&self, args: &[Expr]) -> datafusion::error::Result<String> {
        let names: Vec<_> = args.iter().map(|argument| argument.schema_name().to_string()).collect();
        Ok(if self.name == "_checked_sum" { names[0].clone() } else { format!("{}({})", self.name, names.join(",")) })
    }

    fn return_type(&self, types: &[DataType]) -> datafusion::error::Result<DataType> {
        Ok(self.result_type(types, vec![None; types.len()])?)
    }

    fn return_field_from_args(&self, args: ReturnFieldArgs) -> datafusion::error::Result<FieldRef> {
        let types: Vec<_> = args.arg_fields.iter().map(|field| field.data_type().clone()).collect();
        let found = self.result_type(&types, args.scalar_arguments.iter().map(|value| value.cloned()).collect());
        // While a query is planned its types are not final, so a cast's refusal waits for `coercion`.
        let found = found.or_else(|error| self.target.as_ref().map(|target| target.data_type.clone()).ok_or(error))?;
        Ok(Arc::new(Field::new(&self.name, found, true)))
    }

    fn invoke_with_args(&self, args: ScalarFunctionArgs) -> datafusion::error::Result<ColumnarValue> {
        let constant = |value: &ColumnarValue| match value {
            ColumnarValue::Scalar(value) => Some(value.clone()),
            ColumnarValue::Array(_) => None,
        };
        let constants = args.args.iter().map(constant).collect();
        over_arrays(&args.args, |arrays, rows| self.run(arrays, constants, rows))
    }
}

/// Runs a function of arrays on a call's arguments, once only if all of them are constants.
pub fn over_arrays(
    values: &[ColumnarValue],
    run: impl FnOnce(Vec<ArrayRef>, usize) -> Outcome,
) -> datafusion::error::Result<ColumnarValue> {
    let arrays = ColumnarValue::values_to_arrays(values)?;
    let rows = arrays.first().map_or(1, |array| array.len());
    let result = run(arrays, rows)?;
    Ok(match values.iter().all(|value| matches!(value, ColumnarValue::Scalar(_))) {
        true => ColumnarValue::Scalar(ScalarValue::try_from_array(&result, 0)?),
        false => ColumnarValue::Array(result),
    })
}
